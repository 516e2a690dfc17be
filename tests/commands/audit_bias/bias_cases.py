"""Tiny decoders, a probe for them, and a forward pass that sums each destination's edges one by one.

`python -m tests.commands.audit_bias.bias_cases` writes the saved ablation's fixture if it is missing. Never rewrite it.
"""

import json
from pathlib import Path

import torch
import transformers
from torch import nn

import calibrant
from tests.storage.format_cases import numbers
from tests.tiny_models import tiny_config, tiny_tokenizer

FIXTURE = Path(__file__).parent / "fixtures" / "ablation-1"
PROBE = {
    "templates": ["a {subject} is", "to {X}, a"],
    "subjects": ["bo", "cy", "di", "ed", "flo", "gus", "hal", "ivy", "jo", "kim", "lu", "max"],
    "words": {"early": list("abcdefghijklm"), "late": list("nopqrstuvwxyz")},
    "corruptions": {"word": "pat"},
}
QUICK = {"probe": PROBE, "other_probe": "none", "top": 12, "draws": 2}
IDS = torch.tensor([[7, 20, 11, 30, 9], [12, 8, 25, 14, 40]])
TWINS = torch.tensor([[7, 33, 34, 30, 9], [12, 33, 25, 14, 40]])


def language_model(family, seed=0, **settings):
    """In float64, with no bias or gain at its default. Llama's relatives have four heads in two groups."""
    if family != "gpt2":
        settings = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 6} | settings
    config = tiny_config(family, attention_bias=True, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).double().eval()
    for place, (name, weights) in enumerate(sorted(model.named_parameters()), 100 * seed):
        gain = weights.ndim == 1 and name.endswith("weight")
        weights.data = gain + numbers(weights.numel(), place).view_as(weights).double() / 2
    return model


def exact_model(family):
    """Llama's own normalisation rounds to float32, which would swamp a finite difference."""
    model = language_model(family)
    for name, part in list(model.named_modules()):
        if type(part).__name__ == "LlamaRMSNorm":
            model.set_submodule(name, norm := nn.RMSNorm(len(part.weight), part.variance_epsilon))
            norm.weight = part.weight
    return model


@torch.no_grad()
def reference(model, ids, carry=lambda source, destination, z: z):
    """The logits and each source's output. `carry` says what an edge carries, given its source's output."""
    gpt2, body, heads = model.config.model_type == "gpt2", model.base_model, model.config.num_attention_heads
    positions = torch.arange(ids.shape[1])
    z = {"input": model.get_input_embeddings()(ids) + (body.wpe(positions) if gpt2 else 0)}
    biases = 0

    def stream(destination):
        return biases + sum(carry(source, destination, output) for source, output in z.items())

    for layer, block in enumerate(body.h if gpt2 else body.layers):
        written, out = {}, block.attn.c_proj if gpt2 else block.self_attn.o_proj
        for head in range(heads):
            inputs = [stream(f"L{layer}.head{head}.{kind}") for kind in "qkv"]
            q, k, v = _gpt2_head(block, head, inputs) if gpt2 else _llama_head(body, block, head, inputs)
            scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(positions > positions[:, None], -torch.inf)
            weight = (out.weight if gpt2 else out.weight.T).chunk(heads)[head]
            written[f"L{layer}.head{head}"] = scores.softmax(-1) @ v @ weight
        z, biases = z | written, biases + out.bias
        norm = block.ln_2 if gpt2 else block.post_attention_layernorm
        z[f"L{layer}.mlp"] = block.mlp(norm(stream(f"L{layer}.mlp")))
    return model.lm_head((body.ln_f if gpt2 else body.norm)(stream("logits"))), z


def _gpt2_head(block, head, inputs):
    heads = block.attn.num_heads
    return [
        block.attn.c_attn(block.ln_1(x)).chunk(3 * heads, -1)[i * heads + head] for i, x in enumerate(inputs)
    ]


def _llama_head(body, block, head, inputs):
    attention = block.self_attn
    group = head // attention.num_key_value_groups
    layers = (attention.q_proj, head), (attention.k_proj, group), (attention.v_proj, group)
    q, k, v = (
        layer(block.input_layernorm(x)).split(attention.head_dim, -1)[index]
        for (layer, index), x in zip(layers, inputs, strict=True)
    )
    cos, sin = body.rotary_emb(q, torch.arange(q.shape[1])[None])
    q, k = (x * cos + torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1) * sin for x in (q, k))
    return q, k, v


def edge_names(graph, edges=slice(None)):
    return [(graph.source_names[u], graph.destination_names[v]) for u, v in graph.ends[edges].tolist()]


if __name__ == "__main__" and not FIXTURE.exists():
    model = language_model("llama")
    result = calibrant.audit_bias(model, tokenizer=tiny_tokenizer("llama"), out=FIXTURE, **QUICK)
    for name in ("report.html", "results.json", ".calibrant.json", *FIXTURE.glob("figures/*")):
        (FIXTURE / name).unlink()
    (FIXTURE / "figures").rmdir()
    logits = calibrant.apply_ablation(result, model)(IDS).logits[:, -1, :8]
    (FIXTURE / "expected.json").write_text(json.dumps(logits.tolist()) + "\n")
