"""Run a model, and any ensemble members, for one task."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from calibrant.core.encoded import Encoded, Inputs, Progress, Watcher, no_progress
from calibrant.core.errors import InputError
from calibrant.core.task import Task
from calibrant.models import Model
from calibrant.models.interior import Interior
from calibrant.models.processes import ALONE, Processes
from calibrant.sources.reading import Split


@dataclass(frozen=True)
class Cost:
    """`seconds` is what the model's pass cost when first run, even if it came from the cache this time."""

    truncated: int = 0
    computed: int = 0
    seconds: float = 0.0
    member_seconds: float = 0.0


@dataclass(frozen=True)
class Encoder:
    """The `Runner` of a task: a binary model's two logits become their difference.

    `models` holds the model and then its members, and is empty when the inputs are scores.
    """

    task: Task
    models: tuple[Model, ...]

    @property
    def model(self) -> Model | None:
        return self.models[0] if self.models else None

    @property
    def head(self) -> Tensor | None:
        return None if self.model is None or self.model.head is None else self.narrow(self.model.head.T).T

    @property
    def head_dropout(self) -> float:
        return self.models[0].head_dropout

    @property
    def adapter(self) -> str | None:
        adapter = self.models[0].adapter
        return None if adapter is None or adapter.folder is None else str(adapter.folder)

    def dropout_logits(self, inputs: Inputs, passes: int, seed: int) -> Tensor:
        return self.narrow(self.models[0].dropout_logits(inputs, passes, seed))

    def interior(self, sample: Inputs) -> AbstractContextManager[Interior]:
        return self.models[0].interior(sample, self.narrow)

    def narrow(self, logits: Tensor) -> Tensor:
        """The task's columns of the model's outputs."""
        return logits[..., 1:] - logits[..., :1] if logits.shape[-1] > self.task.width else logits

    def check_members(self, sample: Inputs) -> None:
        model, *members = self.models
        model.inspect(sample)
        for member in members:
            member.inspect(sample)
            names = {names for names in (member.label_names, model.label_names) if names is not None}
            if member.outputs != model.outputs or len(names) > 1:
                raise InputError(
                    f"The member {member.name} does not have the labels of {model.name} in the same order "
                    f"({member.outputs} outputs against {model.outputs}). Give models trained for one task."
                )

    def truncation_warning(self, name: str, count: int) -> list[str]:
        if not count:
            return []
        lost = "Their start" if self.task.options else "The rest"
        return [
            f"Cut to {self.models[0].max_length:,} tokens: {count:,} of the {name} texts. {lost} was not read."
        ]

    def encode(
        self,
        split: Split,
        *,
        layers: Sequence[str] | None = None,
        cache: bool = True,
        progress: Progress = no_progress,
        processes: Processes = ALONE,
        watcher: Watcher | None = None,
    ) -> tuple[Encoded, Cost]:
        targets = None if split.rows.targets is None else torch.tensor(split.rows.targets)
        if split.inputs is None:
            return Encoded(self.narrow(torch.tensor(split.rows.scores)), targets=targets), Cost()
        main, *others = (
            model.encode(
                split.inputs,
                layers=() if i else layers,
                cache=cache,
                progress=progress,
                what=split.name,
                processes=processes,
                watcher=None if i else watcher,
            )
            for i, model in enumerate(self.models)
        )
        members = torch.stack([self.narrow(other.encoded.logits) for other in others], 1) if others else None
        encoded = replace(
            main.encoded, logits=self.narrow(main.encoded.logits), members=members, targets=targets
        )
        computed = main.computed + sum(other.computed for other in others)
        return encoded, Cost(main.truncated, computed, main.seconds, sum(other.seconds for other in others))
