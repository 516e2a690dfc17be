"""Pre-train GPT-2 from random weights, from a corpus to a folder that Transformers loads."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from calibrant.core.encoded import Progress
from calibrant.core.errors import InputError
from calibrant.data.corpus import Corpus
from calibrant.data.questions.hellaswag import Item
from calibrant.models.loading.quiet import quiet
from calibrant.training.hellaswag import count_right
from calibrant.training.language import NextToken, Windows
from calibrant.training.loop import Schedule, train
from calibrant.training.machine import Machine
from calibrant.training.presets import Preset
from calibrant.training.recipes import PretrainRecipe
from calibrant.training.record import TrainedRun, finish_run, finished_run
from calibrant.training.seeds import seeded
from calibrant.training.tokens import Shards, read_shards, tokenise_corpus

_WARMUP_SHARE = 0.05
_EVALUATIONS = 10
_DROPOUTS = ("embd_pdrop", "attn_pdrop", "resid_pdrop")


@dataclass(frozen=True)
class PretrainPlan:
    """A request whose inputs have been found."""

    corpus: Corpus
    recipe: PretrainRecipe
    preset: Preset
    hellaswag: list[Item]


def pretrain_model(plan: PretrainPlan, machine: Machine, folder: Path, progress: Progress) -> TrainedRun:
    """Train into `folder`, or go on from what it holds."""
    preset, seed = plan.preset, plan.recipe.seed
    shards = _shards(plan.corpus, preset, machine, progress)
    windows, tokenizer = Windows(shards, preset.context, preset.val_tokens), shards.tokenizer()
    settings = asdict(preset) | {"corpus_text_or_tokenizer_hash": shards.digest, "seed": seed}
    # Without dropout, the size of a micro-batch changes only the rounding.
    del settings["micro_batch"], settings["tokenizer"]
    if run := machine.processes.on_main(lambda: finished_run(folder, settings)):
        return run
    with seeded(torch.device("cpu"), seed, "weights"), quiet():
        model = transformers.GPT2LMHeadModel(_config(preset, len(shards.counts), tokenizer.eos_token_id))

    def extra_scores() -> dict[str, float]:
        if not (items := len(plan.hellaswag)):
            return {}
        summed, normalised = (
            right / items for right in count_right(model, tokenizer, plan.hellaswag, machine)
        )
        return {"hellaswag": summed, "hellaswag_normalised": normalised, "hellaswag_items": items}

    micro_batch = min(preset.micro_batch, math.ceil(preset.batch_size / machine.processes.count))
    job = NextToken(model, windows, preset.batch_size, micro_batch, seed, machine, extra_scores)
    schedule = _schedule(preset, plan.recipe.eval_every, seed)
    history = train(job, schedule, machine, folder, settings, progress, "Pre-training")
    facts = machine.describe() | {
        "learning_rate": preset.learning_rate,
        "planned_steps": schedule.steps,
        "parameters": sum(p.numel() for p in model.parameters()),
        "vocabulary": len(shards.counts),
        "train_tokens": len(windows.train) * preset.context,
        "val_tokens": len(windows.val) * preset.context,
        "unigram_loss": windows.unigram_loss(),
    }
    run = TrainedRun(settings, history, facts)

    def save(staging: Path) -> None:
        model.config.update(dict.fromkeys(_DROPOUTS, 0.1))  # GPT-2's rate, for fine-tuning and MC dropout
        tokenizer.model_max_length = preset.context
        with quiet():
            model.save_pretrained(staging)
            tokenizer.save_pretrained(staging)

    machine.processes.on_main(lambda: finish_run(folder, run, save))
    return run


def _shards(corpus: Corpus, preset: Preset, machine: Machine, progress: Progress) -> Shards:
    enough = preset.tokens + preset.val_tokens
    folder = machine.processes.on_main(lambda: tokenise_corpus(corpus, preset.tokenizer, enough, progress))
    shards = read_shards(folder)
    if not all(machine.processes.gather(lambda: shards is not None)) or shards is None:
        raise InputError(
            f"Only some processes can see {folder}. Set CALIBRANT_CACHE to storage that all share."
        )
    return shards


def _config(preset: Preset, vocabulary: int, end: int) -> Any:
    return transformers.GPT2Config(
        vocab_size=vocabulary,
        n_positions=preset.context,
        n_embd=preset.width,
        n_layer=preset.layers,
        n_head=preset.heads,
        activation_function="gelu_pytorch_tanh",
        bos_token_id=end,
        eos_token_id=end,
        **dict.fromkeys(_DROPOUTS, 0.0),
    )


def _schedule(preset: Preset, eval_every: int | None, seed: int) -> Schedule:
    steps = math.ceil(preset.tokens / (preset.batch_size * preset.context))
    return Schedule(
        steps=steps,
        learning_rate=preset.learning_rate,
        warmup=round(_WARMUP_SHARE * steps),
        floor=0.1,
        weight_decay=0.1,
        betas=(0.9, 0.95),
        eval_every=eval_every or math.ceil(steps / _EVALUATIONS),
        seed=seed,
    )
