"""Score a model in a coarser label space."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calibrant.core.errors import InputError
from calibrant.core.task import Task
from calibrant.data.formats.objects import load_json
from calibrant.data.targets.vocabulary import Vocabulary


@dataclass(frozen=True)
class LabelMap:
    """`task` has the groups as its labels. `members` holds each group's indices among the model's."""

    task: Task
    members: tuple[tuple[int, ...], ...]

    def pool(self, probs: np.ndarray) -> np.ndarray:
        """Each group's probability: the maximum for multi-label, else the sum, renormalised."""
        if self.task.kind == "multilabel":
            return np.stack([probs[:, list(group)].max(1) for group in self.members], 1)
        if probs.shape[1] == 1:  # A binary task keeps only its positive column.
            probs = np.concatenate([1 - probs, probs], 1)
        sums = np.stack([probs[:, list(group)].sum(1, dtype=np.float64) for group in self.members], 1)
        sums = np.maximum(sums, np.finfo(np.float64).tiny)
        return sums / sums.sum(1, keepdims=True)

    def only(self, groups: Sequence[int]) -> "LabelMap":
        task = Task(self.task.kind, tuple(self.task.labels[i] for i in groups))
        return LabelMap(task, tuple(self.members[i] for i in groups))


def read_label_map(source: str | os.PathLike[str] | Mapping[str, Sequence[str]], task: Task) -> LabelMap:
    """Read {coarse: [fine, ...]}. Fine labels are names or indices, and need not all be used."""
    origin = "The label map" if isinstance(source, Mapping) else str(source)
    groups = source if isinstance(source, Mapping) else load_json(Path(source).expanduser())
    if task.options:
        raise InputError("A multiple-choice task has no labels to group. Leave out --label-map.")
    if task.kind == "regression":
        raise InputError("A label map groups classes, so it has no meaning for regression. Leave it out.")
    if not (
        isinstance(groups, Mapping)
        and groups
        and all(isinstance(g, list | tuple) and g for g in groups.values())
    ):
        raise InputError(
            f"{origin} must give each coarse label a list of the model's labels, "
            f'such as {{"joy": ["joy", "love"]}}.'
        )
    vocabulary, members = Vocabulary(task.labels), []
    for group, fine in groups.items():
        indices = {str(label): vocabulary.lookup(str(label)) for label in fine}
        for label, index in indices.items():
            if index is None:
                raise vocabulary.unknown(label, f"{origin}, group {group!r}")
        members.append(tuple(sorted({index for index in indices.values() if index is not None})))
    index, uses = Counter(index for group in members for index in group).most_common(1)[0]
    if uses > 1 and task.kind != "multilabel":
        raise InputError(f"{origin} puts {task.labels[index]!r} in {uses} groups. Keep it in one.")
    coarse = Task("multilabel" if task.kind == "multilabel" else "multiclass", tuple(map(str, groups)))
    return LabelMap(coarse, tuple(members))
