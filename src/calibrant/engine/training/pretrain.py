"""Pre-train a GPT-2 on a corpus."""

import time
from pathlib import Path

from calibrant.core.encoded import Progress
from calibrant.core.options import PathLike
from calibrant.core.results import header, strict
from calibrant.data.corpus import open_corpus
from calibrant.data.questions.hellaswag import read_hellaswag
from calibrant.engine.results import Result
from calibrant.engine.training.runs import describe_run
from calibrant.report import training as page
from calibrant.storage.runs import RunFolder
from calibrant.training.hellaswag import describe_accuracy, sample_items
from calibrant.training.machine import Machine
from calibrant.training.presets import PRESETS
from calibrant.training.pretraining import PretrainPlan, pretrain_model
from calibrant.training.recipes import PretrainRecipe

_MANY_EPOCHS = 4


def check_pretrain(corpus: PathLike, recipe: PretrainRecipe, text_column: str | None) -> PretrainPlan:
    preset = PRESETS[recipe.preset]
    changes = {name: v for name, v in vars(recipe).items() if v is not None and hasattr(preset, name)}
    if "tokenizer" in changes:
        changes["tokenizer"] = str(recipe.tokenizer)
    preset = preset.changed(changes).checked()
    every = [] if recipe.hellaswag is None else read_hellaswag(recipe.hellaswag)
    items = sample_items(every, recipe.hellaswag_items, recipe.seed)
    return PretrainPlan(open_corpus(corpus, text_column, RunFolder.manifest), recipe, preset, items)


def run_pretrain(plan: PretrainPlan, machine: Machine, out: PathLike, progress: Progress) -> Result:
    start, folder = time.perf_counter(), Path(out).expanduser()
    run = pretrain_model(plan, machine, folder, progress)
    facts, last = run.facts, run.history.evaluations[-1]
    epochs, gain = run.history.tokens / facts["train_tokens"], facts["unigram_loss"] - last["loss"]
    warnings = list(plan.corpus.warnings)
    if plan.recipe.hellaswag_items and not plan.hellaswag:
        warnings.append("--hellaswag-items has no effect without --hellaswag.")
    if gain <= 0:
        warnings.append("The model is no better than counting tokens. Raise --tokens, in another --out.")
    if plan.hellaswag and "hellaswag" not in last:
        warnings.append("The run was over already, so HellaSwag was not scored. Use `calibrant hellaswag`.")
    if epochs > _MANY_EPOCHS:
        warnings.append(f"The corpus was repeated {epochs:,.0f} times. Give more text, or lower --tokens.")
    results = header("pretrain", plan.recipe.seed) | {
        "corpus": plan.corpus.name,
        "preset": plan.recipe.preset,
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
    return Result(page, strict(results))
