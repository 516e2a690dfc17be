"""Pre-train a GPT-2 on a corpus."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from calibrant.commands.hellaswag.run import describe_accuracy
from calibrant.core.encoded import Progress
from calibrant.core.errors import InputError
from calibrant.core.results import Results, header, strict
from calibrant.core.settings import check_choice, check_count, check_number
from calibrant.data.corpus import Corpus, open_corpus
from calibrant.data.hellaswag import Item, read_hellaswag
from calibrant.engine.training.runs import describe_run
from calibrant.storage.runs import RunFolder
from calibrant.training.hellaswag import sample_items
from calibrant.training.machine import Machine
from calibrant.training.presets import PRESETS, Preset
from calibrant.training.pretraining import pretrain_model

_MANY_EPOCHS = 4


@dataclass(frozen=True)
class Plan:
    """A request whose inputs have been found."""

    corpus: Corpus
    name: str
    preset: Preset
    eval_every: int | None
    hellaswag: list[Item]
    seed: int
    warnings: tuple[str, ...] = ()


def check_pretrain(
    corpus: Any,
    preset: str,
    changes: dict[str, Any],
    *,
    text_column: str | None,
    eval_every: int | None = None,
    hellaswag: Any = None,
    hellaswag_items: int | None = None,
    seed: int = 0,
) -> Plan:
    """`changes` holds fields of the preset. Those that are None keep the preset's value."""
    check_choice("preset", preset, PRESETS)
    check_count("seed", seed, least=0)
    counts = {name: changes.get(name) for name in ("tokens", "width", "layers", "batch_size", "micro_batch")}
    for name, value in (counts | {"eval_every": eval_every, "hellaswag_items": hellaswag_items}).items():
        check_count(name, value, optional=True)
    check_number("learning_rate", changes.get("learning_rate"), below=1, optional=True)
    chosen = replace(PRESETS[preset], **{name: value for name, value in changes.items() if value is not None})
    if chosen.width % chosen.heads:
        raise InputError(f"width is {chosen.width}. Give a multiple of the preset's {chosen.heads} heads.")
    items = [] if hellaswag is None else sample_items(read_hellaswag(hellaswag), hellaswag_items, seed)
    idle = ("--hellaswag-items has no effect without --hellaswag.",) if hellaswag_items and not items else ()
    text = open_corpus(corpus, text_column, RunFolder.manifest)
    return Plan(text, preset, chosen, eval_every, items, seed, idle)


def run_pretrain(plan: Plan, machine: Machine, folder: Path, progress: Progress) -> Results:
    start = time.perf_counter()
    options: dict[str, Any] = {"seed": plan.seed, "eval_every": plan.eval_every, "hellaswag": plan.hellaswag}
    run = pretrain_model(plan.corpus, plan.preset, machine, folder, progress=progress, **options)
    facts, last = run.facts, run.history.evaluations[-1]
    epochs, gain = run.history.tokens / facts["train_tokens"], facts["unigram_loss"] - last["loss"]
    warnings = [*plan.corpus.warnings, *plan.warnings]
    if gain <= 0:
        warnings.append("The model is no better than counting tokens. Raise --tokens, in another --out.")
    if plan.hellaswag and "hellaswag" not in last:
        warnings.append("The run was over already, so HellaSwag was not scored. Use `calibrant hellaswag`.")
    if epochs > _MANY_EPOCHS:
        warnings.append(f"The corpus was repeated {epochs:,.0f} times. Give more text, or lower --tokens.")
    results = header("pretrain", plan.seed) | {
        "corpus": plan.corpus.name,
        "preset": plan.name,
        "val_loss": last["loss"],
        "unigram_loss": facts["unigram_loss"],
        "runs": [describe_run(run, selected=False)],
        "verdict": (
            f"After {run.history.tokens:,} tokens, the validation loss is {last['loss']:.3f} nats a token: "
            f"{abs(gain):.3f} {'below' if gain > 0 else 'above'} that of a unigram model."
        ),
        "notes": [
            f"The corpus gave {facts['train_tokens']:,} tokens to train on and {facts['val_tokens']:,} to validate on."
        ],
        "warnings": warnings,
        "seconds": {"train": run.history.seconds, "total": time.perf_counter() - start},
    }
    if "hellaswag" in last:
        items = int(last["hellaswag_items"])
        right = (round(last[key] * items) for key in ("hellaswag", "hellaswag_normalised"))
        results["hellaswag"] = describe_accuracy(items, *right)
    return strict(results)
