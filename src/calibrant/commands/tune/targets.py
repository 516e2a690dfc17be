"""What `tune` can tune: a method's settings, fine-tuning and pre-training."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch

from calibrant.commands.tune import spaces
from calibrant.commands.tune.spaces import Ranges, Settings, Wishes
from calibrant.core.encoded import Progress
from calibrant.core.errors import InputError, NotApplicable
from calibrant.core.method import SharedWork
from calibrant.core.settings import check_choice
from calibrant.engine.choices import Choice
from calibrant.engine.request import Request
from calibrant.engine.setup import Setup, check, encode
from calibrant.engine.training.finetune import read_training_data, run_finetune
from calibrant.engine.training.pretrain import check_pretrain, run_pretrain
from calibrant.methods.crossfit import cross_fit
from calibrant.methods.registry import Entry
from calibrant.models.inputs import hash_tensors
from calibrant.models.loading.provenance import hashes_of
from calibrant.training.machine import find_machine
from calibrant.training.presets import PRESETS, Preset
from calibrant.training.recipes import FinetuneRecipe, PretrainRecipe
from calibrant.training.seeds import derive

TRAINING = ("finetune", "pretrain")


@dataclass(frozen=True)
class TrialScore:
    """A loss on val, what it cost, and any `sizes` that follow from the settings."""

    value: float
    cost: float
    sizes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Tunable:
    """`run` takes all the settings, a seed and a folder. A search resumes only with the same `identity`."""

    name: str
    model: str | None
    metric: str
    unit: str
    wishes: Wishes
    ranges: Ranges
    run: Callable[[Settings, int, Path], TrialScore]
    identity: dict[str, Any]
    untuned: float | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    scored_rows: frozenset[str] = frozenset()


def method_target(entry: Entry, request: Request, wishes: Wishes, progress: Progress) -> Tunable:
    """A trial is a cross-fit on the cached pass of the model."""
    untuned: Any = entry.build(wishes.fixed)
    names = [setting.name for setting in fields(untuned)]
    if not names:
        raise InputError(f"{entry.name} has no settings to tune. Fit it with compare.")
    wishes.check_names(entry.name, names)

    def ranges(diagnostics: Settings) -> Ranges:
        return spaces.resolve(entry.name, wishes, *spaces.method_ranges(untuned, diagnostics), entry.build)

    ranges({})
    # With no test file, `compare` takes its test rows from val. The same rows are left out here.
    choice = Choice(entry, untuned)
    checked = check(request.for_methods([choice]), needs_test=True)
    if obstacle := choice.obstacle(checked.source):
        raise NotApplicable(f"{entry.name} does not apply here. {obstacle}")
    setup = encode(checked, progress)
    problem, ids = setup.problem, checked.splits["val"].ids()

    def fit(settings: Settings, seed: int) -> tuple[TrialScore, Settings]:
        # Nothing is shared between trials, so each pays for all of its own work.
        fitted = cross_fit(entry.build(settings), replace(problem, seed=seed, shared=SharedWork()))
        losses = problem.likelihood.nll(fitted.out_of_fold, problem.val.y)
        return TrialScore(losses.mean().item(), fitted.seconds), fitted.fit.diagnostics

    before, diagnostics = None, Settings()
    with suppress(NotApplicable):  # It may yet apply with other settings, as mc-dropout does with a rate.
        before, diagnostics = fit(wishes.fixed, request.seed)  # it also pays for what is loaded on first use
    return Tunable(
        name=entry.name,
        model=setup.source.name,
        metric="out-of-fold NLL",
        unit="seconds",
        wishes=wishes,
        ranges=ranges(diagnostics),
        run=lambda settings, seed, folder: fit(settings, seed)[0],
        identity=_identity(setup),
        untuned=None if before is None else before.value,
        notes=[
            *(split.rows.note for split in checked.splits.values()),
            f"Trials were scored on {len(problem.val):,} val rows. The other {len(setup.parts['test']):,} played no "
            f"part: they are the test rows of compare with --seed {request.seed} and no --test.",
        ],
        warnings=setup.warnings,
        scored_rows=hashes_of([ids[row] for row in checked.partition.parts["val"].rows], None),
    )


def _identity(setup: Setup) -> dict[str, Any]:
    checked, model = setup.checked, next(iter(setup.source.models), None)
    identity: dict[str, Any] = {
        "weights_hash": model and [model.fingerprint, model.max_length],
        "adapter_hash": model and model.adapter and model.adapter.fingerprints[1],
        "scores": checked.request.loading.scores,
        "unlabelled_rows_hash": None if checked.unlabelled is None else derive(*checked.unlabelled.ids()),
        "train_rows_hash": None,
    }
    for name, split in checked.splits.items():
        identity[f"{name}_rows_hash"] = derive(*split.ids(), hash_tensors([torch.tensor(split.rows.targets)]))
    return identity | {"folds_hash": hash_tensors([setup.problem.folds])}


def finetune_target(request: Request, wishes: Wishes, progress: Progress) -> Tunable:
    """A trial costs the seconds of its training steps, without loading, validating or saving."""
    wishes.check_names("finetune", [name for name in FinetuneRecipe.names() if name != "seed"])

    def recipe(settings: Settings) -> FinetuneRecipe:
        given: Settings = {"max_length": request.loading.max_length} | settings
        return FinetuneRecipe(**given)

    base = recipe(wishes.fixed)
    ranges = spaces.resolve("finetune", wishes, *spaces.finetune_ranges(base), recipe)
    machine = find_machine(request.loading.device)
    rows = request.splits.train, request.splits.val
    data = read_training_data(request.model, *rows, request.reading, request.loading, base.head)

    def run(settings: Settings, seed: int, folder: Path) -> TrialScore:
        results = run_finetune(data, recipe(settings | {"seed": seed}), 1, machine, folder, progress).results
        return TrialScore(results["runs"][0]["kept"]["loss"], results["seconds"]["train"])

    return Tunable(
        name="finetune",
        model=data.source,
        metric="standardised squared error" if data.task.kind == "regression" else "NLL",
        unit="seconds",
        wishes=wishes,
        ranges=ranges,
        run=run,
        identity={
            "model": data.source,
            "train_rows_hash": data.train.digest(),
            "val_rows_hash": data.val.digest(),
            "max_length": request.loading.max_length,
        },
        notes=data.notes,
        warnings=data.warnings,
    )


def pretrain_target(
    preset: Any, corpus: Any, wishes: Wishes, text_column: str | None, device: str | None, progress: Progress
) -> Tunable:
    """A trial costs 6 · parameters · tokens FLOPs (Kaplan et al. 2020), with the embeddings counted."""
    name = "tiny" if preset is None else str(preset)
    check_choice("preset", name, PRESETS)
    if not isinstance(corpus, str | Path):
        raise InputError("To tune pretrain, give the corpus as --train: a file, a folder or a pattern.")
    wishes.check_names("pretrain", [setting.name for setting in fields(Preset)])

    def sized(settings: Settings) -> Preset:
        return PRESETS[name].changed(settings).checked()

    known = spaces.pretrain_ranges(PRESETS[name].changed(wishes.fixed))
    ranges = spaces.resolve("pretrain", wishes, *known, sized)
    machine = find_machine(device)
    plan = check_pretrain(corpus, PretrainRecipe(preset=name), text_column)
    if not plan.corpus.files:
        raise InputError(
            "A stream would give each trial other validation text. Save a part of it to files, and give those."
        )

    def run(settings: Settings, seed: int, folder: Path) -> TrialScore:
        chosen = sized(settings)
        recipe = replace(plan.recipe, seed=seed, eval_every=chosen.tokens)  # so, only at the end
        results = run_pretrain(replace(plan, preset=chosen, recipe=recipe), machine, folder, progress).results
        parameters, tokens = (results["runs"][0][key] for key in ("parameters", "tokens"))
        return TrialScore(results["val_loss"], 6.0 * parameters * tokens, {"parameters": parameters})

    return Tunable(
        name="pretrain",
        model=name,
        metric="loss",
        unit="FLOPs",
        wishes=wishes,
        ranges=ranges,
        run=run,
        identity={"preset": name, "corpus_files_hash": plan.corpus.identity()},
        warnings=list(plan.corpus.warnings),
    )
