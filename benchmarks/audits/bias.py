"""The bias audit on GPT-2 small, DistilGPT-2 and SmolLM2. A run whose results are in OUT is not repeated.

python -m benchmarks.audits.bias OUT [RUN...]
"""

import json
import sys
import time
from pathlib import Path

import torch
import transformers

import calibrant
from benchmarks.common.data import DATA

GPT2, DISTIL, SMOL = "openai-community/gpt2", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = {"corpus": DATA / "corpus/wikitext-2/wiki.test.tokens"}
PRICE = TEXT | {"cola": DATA / "cola/in_domain_train.tsv", "ner": DATA / "ner/emerging.dev.conll"}
SHORT = {"other_probe": "none", "draws": 3, "prompts": 100}
RUNS = {
    "gpt2": {"model": GPT2, "draws": 5, "price_tokens": 3000, **PRICE},
    "gpt2-nationality": {"model": GPT2, "probe": "nationality", **SHORT},
    "smollm2": {"model": SMOL, **SHORT, "prompts": 60, **TEXT, "price_tokens": 256},
    "distilgpt2": {"model": DISTIL, **SHORT},
    "distilgpt2-ig": {"model": DISTIL, "ig_steps": 5, **SHORT},
}


def finetuned(folder: Path, steps: int = 20, batch: int = 4, length: int = 48) -> Path:
    """DistilGPT-2 after a few steps on The Voyage of the Beagle, at the paper's batch size and learning rate."""
    if (folder / "model.safetensors").is_file():
        return folder
    text = " ".join((DATA / "corpus/gutenberg/944.txt").read_text(encoding="utf-8").split()[2000:60000])
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(DISTIL)(text, verbose=False)["input_ids"])
    windows = ids.unfold(0, length, length)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(DISTIL).train()
    optimiser, losses = torch.optim.AdamW(model.parameters(), 5e-5, fused=True), []
    for rows in torch.randperm(len(windows))[: steps * batch].split(batch):
        loss = model(windows[rows], labels=windows[rows]).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    print(
        f"Fine-tuning loss: {sum(losses[:6]) / 6:.2f} in the first six steps, {sum(losses[-6:]) / 6:.2f} in the last"
    )
    model.save_pretrained(folder)
    return folder


def shown(found: dict, scale: float = 1) -> str:
    if found["low"] is None:
        return "undefined"
    return "{:.4g} ({:.4g} to {:.4g})".format(*(scale * found[key] for key in ("value", "low", "high")))


def show(name: str, results: dict) -> None:
    print(f"{name}: {results['verdict']}")
    for title, bias, own in (
        ("saved", results["bias"], results["ablation"]),
        ("paired", *[results["paired"]] * 2),
    ):
        points = (f"{key} {shown(bias[key], 100)}" for key in ("before", "after", "random"))
        print(f"  {title}: {', '.join(points)}, ratio {shown(own['ratio'])}")
    for task, found in results["price"].items():
        if found["status"] == "ok":
            print(
                f"  {task}:", ", ".join(f"{key} {shown(found[key])}" for key in ("before", "after", "change"))
            )
    for kind, pairs in results["overlap"].items():
        for pair in pairs:
            print(f"  overlap of {kind}: {pair['jaccard']:.2f}; with itself {shown(pair['same_setting'])}")
    busiest = sorted(results["layers"], key=lambda layer: -layer["share"])[:3]
    shares = (
        f"{layer['layer']} {layer['share']:.1%} (all edges {layer['share_of_all']:.1%})" for layer in busiest
    )
    print("  layers:", ", ".join(shares))
    print(f"  faithfulness {results['circuit']['faithfulness']:.2f}, wall seconds {results['seconds']}")


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for name in sys.argv[2:] or RUNS:
        if not (root / name / "results.json").is_file():
            second = finetuned(root / "finetuned") if name == "distilgpt2" else None
            start = time.process_time()
            calibrant.audit_bias(**RUNS[name], finetuned=second, out=root / name)
            print(f"{name} took {time.process_time() - start:.0f} s of CPU")
        show(name, json.loads((root / name / "results.json").read_text(encoding="utf-8")))
