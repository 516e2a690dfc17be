"""Everything before fitting: open the model, read and check every split, and encode them."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from calibrant.core.encoded import Encoded, Inputs, Progress
from calibrant.core.errors import InputError
from calibrant.core.likelihood import likelihood_of
from calibrant.core.method import Problem
from calibrant.core.settings import check_choice, check_count
from calibrant.core.task import Task, parse_task_kind
from calibrant.data import Columns, Table, read_label_map, read_label_names
from calibrant.data.options import has_options, option_task, wants_options
from calibrant.decisions.targets import Targets
from calibrant.engine.choices import Choice
from calibrant.engine.splitting import FIXED_ROLES, Layout, lay_out, usable_unlabelled
from calibrant.models import Model
from calibrant.models.adapter_files import merged_adapter
from calibrant.models.ensemble import adapter_warnings, open_ensemble, other_members, rows_seen
from calibrant.models.hub import located
from calibrant.models.opening import generates_text
from calibrant.models.processes import ALONE, Processes
from calibrant.sources.encoding import Cost, Encoder
from calibrant.sources.misreading import check_not_soft_labels, check_reading
from calibrant.sources.reading import Arrays, Reader, Split

log = logging.getLogger("calibrant")
# A regressor can memorise train. This share of the targets' variance is within a temperature's reach of all of it.
_LEAST_TRAIN_NOISE = 1e-5


@dataclass(frozen=True, kw_only=True)
class Request:
    """A model and its data, as the user gave them."""

    model: Any
    val: Any
    train: Any = None
    test: Any = None
    holdout: Any = None
    shift: Mapping[str, Any] = field(default_factory=dict)
    ood: Mapping[str, Any] = field(default_factory=dict)
    label_map: Any = None
    scores: Any = None
    member: Sequence[Any] = ()
    adapter: Any = None
    unlabelled: Any = None
    task: str | None = None
    labels: Any = None
    columns: Columns = field(default_factory=Columns)
    targets: Targets = field(default_factory=Targets)
    max_length: int | None = None
    layers: Sequence[str] | None = None
    tokenizer: Any = None
    trust_remote_code: bool = False
    device: str | None = None
    dtype: str | None = None
    revision: str | None = None
    seed: int = 0
    processes: Processes = ALONE

    def __post_init__(self) -> None:
        check_count("seed", self.seed, least=0)
        object.__setattr__(self, "seed", int(self.seed))  # torch refuses NumPy's integers
        if self.label_map is not None and not self.shift:
            raise InputError("--label-map is for shifted sets, and there is none. Add --shift NAME=FILE.")
        if self.val is None:
            raise InputError("There is no val split. Give labelled rows that the model was not trained on.")
        if self.model is None and self.scores is None:
            raise InputError("Give a model, or pass --scores logits or --scores probs for files of scores.")
        if self.scores is not None:
            check_choice("kind of scores", self.scores, ("logits", "probs"))
            if self.model is not None or self.member or self.adapter is not None:
                raise InputError(
                    "--scores is for files that already hold a model's outputs. Leave out the model."
                )
            if self.unlabelled is not None or wants_options(self.task):
                what = "--task multiple-choice" if self.unlabelled is None else "--unlabelled"
                raise InputError(f"{what} needs a model, not only scores. Leave it out.")
        for role, named in (("shift", self.shift), ("ood", self.ood)):
            if not isinstance(named, Mapping):
                raise InputError(f"{role} must name each set, as in {role}={{'name': data}}.")
        names = [*FIXED_ROLES, *self.shift, *self.ood]
        for name in names:
            if names.count(name) > 1 or not (isinstance(name, str) and name):
                raise InputError(f"{name!r} cannot name a shift or ood set: each needs a name of its own.")
        object.__setattr__(self, "model", located(self.model, self.revision))
        object.__setattr__(self, "member", self.member or other_members(self.model))

    def sources(self) -> dict[str, tuple[str, Any]]:
        """Each given split's role and data, by name."""
        fixed = {role: (role, getattr(self, role)) for role in FIXED_ROLES if getattr(self, role) is not None}
        named = {
            name: (role, data) for role in ("shift", "ood") for name, data in getattr(self, role).items()
        }
        return fixed | named

    def serving(self, choices: Iterable[Choice]) -> "Request":
        """If one of these methods needs it, with the adapter that `finetune` merged into the model."""
        if self.adapter is None and any(choice.entry.needs == "adapter" for choice in choices):
            return replace(self, adapter=merged_adapter(self.model))
        return self

    def open_models(self, letters: Sequence[str] | None = None) -> tuple[Model, ...]:
        if self.model is None:
            return ()
        common: dict[str, Any] = {
            "device": self.device,
            "dtype": self.dtype,
            "revision": self.revision,
            "max_length": self.max_length,
            "trust_remote_code": self.trust_remote_code,
            "tokenizer": self.tokenizer,
            "letters": letters,
        }
        return open_ensemble(self.model, self.adapter, self.member, self.layers, common)


@dataclass(frozen=True)
class Checked:
    """A request whose every input has been read and found sound."""

    request: Request
    encoder: Encoder
    splits: dict[str, Split]
    layout: Layout
    unlabelled: Inputs | None = None

    def obstacle(self, choice: Choice) -> str | None:
        return choice.obstacle(self.encoder, self.splits["val"].inputs)


@dataclass(frozen=True)
class Setup:
    """`parts` holds the encoded rows of each part of the layout, and `costs` what each given split cost."""

    checked: Checked
    problem: Problem
    parts: dict[str, Encoded]
    costs: dict[str, Cost]
    seconds: float
    warnings: list[str]


def check(request: Request, *, needs_test: bool) -> Checked:
    declared = None if request.task is None or wants_options(request.task) else parse_task_kind(request.task)
    names = None if request.labels is None else read_label_names(request.labels)
    sources = request.sources()
    # Files are opened before the model, which may have to be downloaded.
    opener = Reader(scores=request.scores, columns=request.columns)
    opened = {
        name: opener.open(data, name, "none" if role == "ood" else "required", names or ())
        for name, (role, data) in sources.items()
    }
    pool = None if request.unlabelled is None else opener.open(request.unlabelled, "unlabelled", "none")
    task = _choice_task(request, [opened["val"], *opened.values(), pool], names)
    models = request.open_models(None if task is None else task.labels)
    reader = replace(opener, model=models[0] if models else None)
    task = task or reader.find_task(opened["val"], names, declared)
    request.targets.check(task)
    label_map = None if request.label_map is None else read_label_map(request.label_map, task)
    splits = {"val": reader.settled(opened["val"], names).read(opened["val"], "val", task, "required")}
    for name, (role, _) in sources.items():
        # Sets from elsewhere have columns of their own, so there the user's names are only a preference.
        columns = request.columns if role in FIXED_ROLES else Columns()
        if name != "val":
            splits[name] = replace(reader, columns=columns, prefer=splits["val"].rows.columns).read(
                opened[name],
                name,
                task,
                "none" if role == "ood" else "required",
                label_map if role == "shift" else None,
            )
        log.info(splits[name].rows.note)
    encoder = Encoder(task, models)
    if (inputs := splits["val"].inputs) is not None:
        encoder.check_members(inputs)
    splits = {name: splits[name] for name in sources}
    roles = {name: role for name, (role, _) in sources.items()}
    layout = lay_out(
        task,
        splits,
        roles,
        rows_seen(models),
        test=needs_test,
        holdout=request.targets.needs_holdout,
        seed=request.seed,
    )
    layout.warnings.extend(adapter_warnings(models))
    if models and (adapter := models[0].adapter) is not None:
        layout.notes.append(f"The model runs with {adapter.source or 'its adapter'}, unmerged.")
    if pool is None:
        return Checked(request, encoder, splits, layout)
    reader = replace(reader, columns=Columns(), prefer=splits["val"].rows.columns)
    unlabelled = reader.read(pool, "unlabelled", task, "none")
    log.info(unlabelled.rows.note)
    inputs, warnings = usable_unlabelled(unlabelled, layout, splits)
    layout.warnings.extend([*unlabelled.rows.warnings, *warnings])
    return Checked(request, encoder, splits, layout, inputs)


def _choice_task(
    request: Request, opened: Sequence[Table | Arrays | None], names: Sequence[str] | None
) -> Task | None:
    """The task, if it is multiple choice: as stated, or for a language model and such a val, which comes first."""
    stated, val = wants_options(request.task), opened[0]
    if not isinstance(val, Table):
        if stated:
            raise InputError("The val split is tensors, but multiple choice needs a table of questions.")
        return None
    found = stated or (
        request.task is None
        and request.model is not None
        and has_options(val, request.columns)
        and generates_text(request.model, request.adapter, trust_remote_code=request.trust_remote_code)
    )
    tables = {id(table): table for table in opened if isinstance(table, Table)}
    return option_task(list(tables.values()), request.columns, names) if found else None


def encode(checked: Checked, progress: Progress) -> Setup:
    start, encoder, layout = time.perf_counter(), checked.encoder, checked.layout
    warnings = [
        warning for split in checked.splits.values() for warning in split.rows.warnings
    ] + layout.warnings
    parts, costs = {}, {}
    for source in dict.fromkeys(["val", *checked.splits]):  # val first, since it can show a misreading
        split = checked.splits[source]
        whole, costs[source] = encoder.encode(split, progress=progress, processes=checked.request.processes)
        if source == "val" and checked.request.task is None:
            check_not_soft_labels(encoder.task, split, whole.logits)
        warnings += check_reading(
            encoder.task, split, whole.logits, may_have_shifted=source not in FIXED_ROLES
        )
        warnings += encoder.truncation_warning(source, costs[source].truncated)
        for name, part in layout.parts.items():
            if part.source == source:
                rows = whole if len(part) == len(whole) else whole.take(torch.from_numpy(part.rows))
                parts[name] = replace(rows, groups=torch.from_numpy(part.groups))
    costs = {source: costs[source] for source in checked.splits}
    parts = {
        name: parts[name] for source in costs for name, part in layout.parts.items() if part.source == source
    }
    likelihood, train = likelihood_of(encoder.task), parts.get("train")
    problem = Problem(
        likelihood if train is None else likelihood.fitted(train.logits, train.y, least=_LEAST_TRAIN_NOISE),
        parts["val"],
        torch.from_numpy(layout.folds),
        train,
        encoder.head,
        encoder if encoder.models else None,
        checked.request.seed,
        unlabelled=checked.unlabelled,
    )
    return Setup(checked, problem, parts, costs, time.perf_counter() - start, warnings)
