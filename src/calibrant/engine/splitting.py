"""Decide which rows play which part, before anything is encoded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from calibrant.core.encoded import Inputs
from calibrant.core.errors import InputError
from calibrant.core.task import Task
from calibrant.data import assign_folds, group_ids, overlap_warnings
from calibrant.models.provenance import Seen, among, hashes_of
from calibrant.sources.reading import Split

FOLDS = 5
FIXED_ROLES = ("train", "val", "holdout", "test")
_UNTOUCHED = "a guarantee needs rows that played no part in fitting"


@dataclass(frozen=True)
class Part:
    """The `rows` of the split named `source` that have this role, and which of them belong together."""

    role: str
    source: str
    rows: np.ndarray
    groups: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, chosen: np.ndarray, role: str | None = None) -> "Part":
        return replace(self, role=role or self.role, rows=self.rows[chosen], groups=self.groups[chosen])


@dataclass(frozen=True)
class Layout:
    parts: dict[str, Part]
    folds: np.ndarray
    notes: list[str]
    warnings: list[str]


def lay_out(
    task: Task,
    splits: Mapping[str, Split],
    roles: Mapping[str, str],
    history: Seen,
    *,
    test: bool,
    holdout: bool,
    seed: int,
) -> Layout:
    """`test` and `holdout` say whether those parts are needed. If so and not given, they come out of val.

    `history` holds the rows that `finetune` or `distill` used for the model. No guarantee rests on them.
    """
    ids = {name: np.array(split.ids(), dtype=object) for name, split in splits.items()}
    parts = {
        name: Part(roles[name], name, np.arange(len(split)), group_ids(list(ids[name]), split.rows.groups))
        for name, split in splits.items()
    }
    notes, warnings = [], overlap_warnings({name: list(values) for name, values in ids.items()})
    targets = splits["val"].rows.targets
    assert targets is not None

    def deal(count: int) -> np.ndarray:
        folds = assign_folds(parts["val"].groups, targets[parts["val"].rows], count, seed)
        if folds.max() == 0:
            raise InputError(
                f"The val split has too few distinct rows or groups: {len(splits['val']):,} rows must serve as "
                f"{' and '.join(wanted)}. Give more rows; a few hundred are a good start."
            )
        return folds

    warnings += _leave_out_trained(parts, splits, ids, history)
    wanted = [
        "val",
        *(name for name, needed in (("test", test), ("holdout", holdout)) if needed and name not in parts),
    ]
    for name in wanted[1:]:
        taken = deal(3 if name == "test" else 2) == 0
        parts[name], parts["val"] = parts["val"].where(taken, name), parts["val"].where(~taken)
        notes.append(f"No {name} split was given, so {len(parts[name]):,} rows of val serve as one.")

    warnings += _set_aside_used(parts, splits, ids, history)

    def seen(name: str, *others: str) -> np.ndarray:
        """Whether each row of a part is a duplicate or a relative of a row in the other parts."""
        hashes = (hashes_of(*_keys(parts[other], splits, ids)) for other in others if other in parts)
        return among(frozenset().union(*hashes), *_keys(parts[name], splits, ids))

    for name, others, reason in (
        ("holdout", ("train", "val"), _UNTOUCHED),
        ("train", ("val",), "no method may be tuned on rows that it was fitted on"),
    ):
        if name in parts and (shared := seen(name, *others)).any():
            parts[name] = parts[name].where(~shared)
            warnings.append(
                f"Left out of {name}: {shared.sum():,} of its rows, which share their input or group with "
                f"{' or '.join(others)}, because {reason}."
            )
            if not len(parts[name]):
                raise InputError(
                    f"Every {name} row also occurs in {' or '.join(others)}, but {reason}. Give other rows."
                )
    if "train" not in parts and splits["val"].inputs is not None:
        notes.append("No train split was given, so posteriors, probes and banks are cross-fitted on val.")
    warnings += _absent_labels(task, targets[parts["val"].rows])
    return Layout(parts, deal(FOLDS), notes, warnings)


def usable_unlabelled(pool: Split, layout: Layout, splits: Mapping[str, Split]) -> tuple[Inputs, list[str]]:
    """The unlabelled inputs that are not holdout rows, and the warnings."""
    assert pool.inputs is not None
    ids, warnings = pool.ids(), []

    def shared_with(name: str) -> np.ndarray:
        if (part := layout.parts.get(name)) is None:
            return np.zeros(len(ids), dtype=bool)
        return among(frozenset(np.array(splits[part.source].ids(), dtype=object)[part.rows]), ids, None)

    held = shared_with("holdout")
    if held.all():
        raise InputError(f"Every unlabelled row also occurs in holdout, but {_UNTOUCHED}. Give other rows.")
    if held.any():
        warnings.append(
            f"Left out of unlabelled: {held.sum():,} rows that occur in holdout, because {_UNTOUCHED}."
        )
    if count := (shared_with("test") & ~held).sum():
        warnings.append(f"{count:,} unlabelled rows occur in test, so a method may have seen those inputs.")
    return pool.inputs.take(np.flatnonzero(~held).tolist()), warnings


def _keys(
    part: Part, splits: Mapping[str, Split], ids: Mapping[str, np.ndarray]
) -> tuple[list[str], list[str] | None]:
    """The ids and groups of a part's rows."""
    groups = splits[part.source].rows.groups
    return list(ids[part.source][part.rows]), None if groups is None else [groups[row] for row in part.rows]


def _leave_out_trained(
    parts: dict[str, Part], splits: Mapping[str, Split], ids: Mapping[str, np.ndarray], history: Seen
) -> list[str]:
    """Take the rows that the model was trained on out of the parts that score it, and return the warnings."""
    warnings = []
    for name, part in parts.items():
        if part.role not in ("val", "test", "shift"):
            continue
        if (trained := among(history.trained, _keys(part, splits, ids)[0], None)).all():
            raise InputError(
                f"The model was trained on every row of {name}, so they would only flatter it. Give other rows."
            )
        if trained.any():
            parts[name] = part.where(~trained)
            warnings.append(
                f"Left out of {name}: {trained.sum():,} of its rows, on which the model was trained."
            )
    return warnings


def _set_aside_used(
    parts: dict[str, Part], splits: Mapping[str, Split], ids: Mapping[str, np.ndarray], history: Seen
) -> list[str]:
    """Take the rows that shaped the model out of the holdout, and return the warnings."""
    warnings = []

    def used(name: str, hashes: frozenset[str]) -> np.ndarray:
        return among(hashes, *_keys(parts[name], splits, ids))

    if "holdout" in parts and (spent := used("holdout", history.trained | history.selected)).any():
        if spent.all():
            raise InputError(
                f"The model was trained or its checkpoint chosen on every row of {parts['holdout'].source}, "
                "so no guarantee can rest on them. Give fresh labelled rows with --holdout."
            )
        parts["holdout"] = parts["holdout"].where(~spent)
        warnings.append(
            f"Left out of holdout: {spent.sum():,} of its rows, on which the model was trained or its "
            f"checkpoint chosen, because {_UNTOUCHED}."
        )
    for name in ("val", "test"):
        if name in parts and (count := used(name, history.trained).sum()):
            warnings.append(
                f"{count:,} of the {name} rows share a group with rows that the model was trained on, which can "
                "flatter it."
            )
    return warnings


def _absent_labels(task: Task, targets: np.ndarray) -> list[str]:
    if task.kind == "regression" or task.options:
        return []
    if task.kind == "multilabel":
        counts = targets.sum(0)
    else:
        counts = np.bincount(targets.reshape(-1).astype(np.int64), minlength=len(task.labels))
    absent = [repr(label) for label, count in zip(task.labels, counts, strict=True) if not count]
    if not absent:
        return []
    names = ", ".join(absent[:5]) + (f" and {len(absent) - 5:,} more" if len(absent) > 5 else "")
    return [
        f"No val row has the label {names}. Val cannot check its probability, so no method may rule it out."
    ]
