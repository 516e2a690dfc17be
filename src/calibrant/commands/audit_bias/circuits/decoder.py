"""A private copy of a GPT-2 or Llama-family model, with hooks where the residual stream is written and read."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from calibrant.commands.audit_bias.circuits.graph import Graph
from calibrant.core.errors import InputError
from calibrant.models.loading.weights import private_copy

FAMILIES = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
_BATCH_VALUES = 2**25  # in one tensor of every source's output


class PassHooks:
    """What a pass shows, in the order that it happens. Tensors start with (rows, positions)."""

    def masked(self, mask: object) -> None:
        """The attention mask that the caller gave, in whatever form, or None."""

    def placed(self, positions: Tensor) -> None:
        """The position ids that the model uses."""

    def wrote(self, stage: int, output: Tensor) -> None:
        """The output of the sources before `stage`. For heads it is taken before the output projection."""

    def reads(self, stage: int, stream: Tensor) -> Tensor:
        """The stream before a stage's normalisation. The stage reads what is returned; later ones do not."""
        return stream

    def projected(self, stage: int, part: int, output: Tensor) -> Tensor:
        """The output of one of an attention stage's `projections`."""
        return output


def check_decoder(module: Any, name: str) -> None:
    family = getattr(getattr(module, "config", None), "model_type", None)
    if family not in FAMILIES:
        raise InputError(
            f"{name} is {f'a {family} model' if family else 'not a Hugging Face model'}. Edges need a decoder "
            f"that normalises before each block and adds the block's output as it is. Give one of these "
            f"families: {', '.join(FAMILIES)}."
        )
    if getattr(module, "lm_head", None) is None:
        raise InputError(f"{name} has no language-model head. Load it with AutoModelForCausalLM.")
    hooks = module.base_model._forward_pre_hooks.values()
    if any(getattr(hook, "func", None) is _on_start for hook in hooks):
        raise InputError(f"{name} has an ablation applied already. Give the model that it was applied to.")
    if getattr(module, "is_quantized", False) or any(hasattr(p, "base_layer") for p in module.modules()):
        raise InputError(
            f"{name} is quantised or has adapters. Load its plain weights, and merge any adapter into them "
            "with merge_and_unload."
        )


class Decoder:
    """The model runs its own code. Its copy shares its weights, but gives each head its own keys and values."""

    def __init__(self, original: nn.Module, device: torch.device) -> None:
        module: Any = private_copy(original, device)
        self.module, config, body = module, module.config, module.base_model
        blocks: list[tuple[Any, ...]]
        self.graph = Graph(config.num_hidden_layers, config.num_attention_heads)
        if config.model_type == "gpt2":
            self._positions, last = body.wpe, body.ln_f
            blocks = [(b.ln_1, b.ln_2, [b.attn.c_attn], b.attn.c_proj, b.mlp) for b in body.h]
        else:
            self._positions, last, blocks = body.rotary_emb, body.norm, []
            for block in body.layers:
                heads = _ungroup(block.self_attn)
                inputs = [heads.q_proj, heads.k_proj, heads.v_proj]
                blocks.append(
                    (block.input_layernorm, block.post_attention_layernorm, inputs, heads.o_proj, block.mlp)
                )
            config.num_key_value_heads = config.num_attention_heads
        self._norms = [*(norm for block in blocks for norm in block[:2]), last]
        self.projections = {2 * layer: block[2] for layer, block in enumerate(blocks)}
        self._writers = {
            2 * layer + stage: block[2 + stage] for layer, block in enumerate(blocks) for stage in (1, 2)
        }

    def attach(self, tap: PassHooks) -> list[Any]:
        """Call `tap` in every pass, until the handles that are returned are removed."""
        handles = [
            self.module.base_model.register_forward_pre_hook(partial(_on_start, tap), with_kwargs=True),
            self._positions.register_forward_pre_hook(partial(_on_place, tap), with_kwargs=True),
        ]
        for stage, norm in enumerate(self._norms):
            handles.append(norm.register_forward_pre_hook(partial(_on_read, tap, stage)))
        for stage, writer in self._writers.items():
            handles.append(writer.register_forward_hook(partial(_on_write, tap, stage)))
        for stage, projections in self.projections.items():
            for part, projection in enumerate(projections):
                handles.append(projection.register_forward_hook(partial(_on_project, tap, stage, part)))
        return handles

    @contextmanager
    def tapped(self, tap: PassHooks) -> Iterator[None]:
        with ExitStack() as stack:
            for handle in self.attach(tap):
                stack.enter_context(handle)
            yield

    def embed(self, ids: Tensor) -> Tensor:
        return self.module.get_input_embeddings()(ids.to(self.module.device))

    def states(self, embeddings: Tensor) -> Tensor:
        """What the language-model head reads: (rows, positions, width)."""
        return self.module.base_model(inputs_embeds=embeddings, use_cache=False, return_dict=True)[0]

    def next_token(self, embeddings: Tensor) -> Tensor:
        """The probability of each token after the last position: (rows, vocabulary)."""
        return self.module.lm_head(self.states(embeddings)[:, -1]).softmax(-1)

    def batches(self, sequences: Sequence[Sequence[int]]) -> Iterator[tuple[list[int], Tensor]]:
        """Row numbers and their token ids. The rows of a batch are equally long, so nothing is padded."""
        tokens = _BATCH_VALUES // (len(self.graph.source_names) * self.module.config.hidden_size)
        for length in sorted({len(ids) for ids in sequences}):
            alike = torch.tensor([row for row, ids in enumerate(sequences) if len(ids) == length])
            for rows in alike.tensor_split(min(len(alike), 1 + len(alike) * length // max(tokens, 1))):
                yield rows.tolist(), torch.tensor([sequences[row] for row in rows])

    def contributions(self, stage: int, output: Tensor, which: Tensor | slice = slice(None)) -> Tensor:
        """What each source before `stage` adds to the stream: (sources, rows, positions, width).

        The output projection's bias belongs to no head, and is left out.
        """
        if stage % 2 == 0:
            return output[None]
        heads = self.graph.heads
        weight = _matrix(self._writers[stage]).T.unflatten(0, (heads, -1))
        return torch.einsum("bthe,hed->hbtd", output.unflatten(-1, (heads, -1))[:, :, which], weight[which])

    def project(self, stage: int, part: int, which: Tensor, streams: Tensor) -> Tensor:
        """Queries, keys or values from a stream for each: (which, rows, positions, width) to (…, head width)."""
        weight, bias = self._slices(stage, part)
        output = torch.einsum("vbtd,ved->vbte", self._norms[stage].forward(streams), weight[which])
        return output if bias is None else output + bias[which, None, None]

    def pull_back(self, stage: int, part: int, stream: Tensor, gradient: Tensor) -> Tensor:
        """From the gradient at a projection's output, that at each destination's own copy of the stream."""
        weight, _ = self._slices(stage, part)
        normalised = torch.einsum("btve,ved->vbtd", gradient.unflatten(-1, weight.shape[:2]), weight)
        with torch.enable_grad():
            copies = stream.detach().expand_as(normalised).requires_grad_()
            return torch.autograd.grad(self._norms[stage].forward(copies), copies, normalised)[0]

    def _slices(self, stage: int, part: int) -> tuple[Tensor, Tensor | None]:
        projection = self.projections[stage][part]
        shape = (3 * self.graph.heads // len(self.projections[stage]), -1)
        bias = None if projection.bias is None else projection.bias.unflatten(0, shape)
        return _matrix(projection).unflatten(0, shape), bias


def _matrix(layer: Any) -> Tensor:
    """(outputs, inputs). GPT-2's Conv1D keeps the transpose."""
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.T


def _ungroup(attention: Any) -> Any:
    """Repeat the keys and values that several heads share, so that each head's can be patched alone."""
    if (copies := attention.num_key_value_groups) > 1:
        for layer in (attention.k_proj, attention.v_proj):
            for name, value in list(layer.named_parameters()):
                repeated = value.unflatten(0, (-1, attention.head_dim)).repeat_interleave(copies, 0)
                setattr(layer, name, nn.Parameter(repeated.flatten(0, 1), requires_grad=False))
            layer.out_features *= copies
        attention.num_key_value_groups = 1
    return attention


def _on_start(tap: PassHooks, _: nn.Module, inputs: object, named: dict[str, Any]) -> None:
    tap.masked(named.get("attention_mask"))


def _on_place(tap: PassHooks, _: nn.Module, inputs: tuple[Tensor, ...], named: dict[str, Any]) -> None:
    tap.placed(named["position_ids"] if "position_ids" in named else inputs[-1])


def _on_read(tap: PassHooks, stage: int, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    if stage == 0:
        tap.wrote(0, inputs[0])
    return tap.reads(stage, inputs[0])


def _on_write(tap: PassHooks, stage: int, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
    tap.wrote(stage, inputs[0] if stage % 2 else output)


def _on_project(
    tap: PassHooks, stage: int, part: int, _: nn.Module, inputs: object, output: Tensor
) -> Tensor:
    return tap.projected(stage, part, output)
