"""A saved predictor at work."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from calibrant.commands.evaluate.run import assess_package
from calibrant.core.encoded import Encoded, Progress, no_progress
from calibrant.core.prediction import Prediction
from calibrant.core.prompt import prompt_of
from calibrant.core.results import Results
from calibrant.data import Columns, Rows, read_label_map
from calibrant.models import Model, TextInputs, open_model
from calibrant.models.processes import ALONE, Processes
from calibrant.serving.service import TaskService
from calibrant.sources.encoding import Cost, Encoder
from calibrant.sources.frames import prediction_frame
from calibrant.sources.reading import Labels, Reader, Split, check_takes_text
from calibrant.sources.references import following, reopen, with_adapter
from calibrant.storage.package import ModelReference, Package

Found = tuple[Encoded, Prediction]


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    model: Any = None
    adapter: Any = None
    member: Sequence[Any] = ()
    tokenizer: Any = None
    device: str | None = None
    dtype: str | None = None
    trust_remote_code: bool = False

    def for_model(self, reference: ModelReference) -> dict[str, Any]:
        """The arguments of `open_model` that run it as it was fitted."""
        return {
            "device": self.device,
            "dtype": self.dtype or reference.dtype,
            "max_length": reference.max_length,
            "tokenizer": self.tokenizer,
            "trust_remote_code": self.trust_remote_code,
            "fitted": True,
        }


class Deployed(TaskService[Package, Found]):
    """A package with its models open."""

    def __init__(self, package: Package, encoder: Encoder, processes: Processes = ALONE) -> None:
        super().__init__(package, encoder)
        self.processes = processes

    @staticmethod
    def open(package: Package, folder: Path, options: LoadOptions) -> "Deployed":
        references, opened = package.models, list[Model]()

        def opener(source: Any, reference: ModelReference) -> Model:
            adapter, flag = (None, "--member") if opened else (options.adapter, "--adapter")
            if reference.adapter_fingerprint is not None:
                source, adapter = with_adapter(reference, folder, source, adapter, flag)
            model = open_model(
                source,
                adapter=adapter,
                letters=package.task.labels if package.task.options else None,
                **options.for_model(reference),
            )
            if opened:
                model.share_base(opened[0])
            opened.append(model)
            return model

        models = reopen(following(references, options.model), folder, options.model, options.member, opener)
        return Deployed(package, Encoder(package.task, models))

    @property
    def layers(self) -> list[str]:
        """The depths that the method and the decision rules read."""
        return list(dict.fromkeys([*self.package.predictor.layers, *self.package.policy.layers]))

    def reader(self, columns: Columns) -> Reader:
        return Reader(self.encoder.model, self.package.scores, columns, self.package.columns)

    def run(
        self, split: Split, *, cache: bool = False, progress: Progress = no_progress
    ) -> tuple[Encoded, Prediction, Cost]:
        """One pass that keeps only the layers in use, and the method's prediction from it."""
        predictor = self.package.predictor
        encoded, cost = self.encoder.encode(
            split,
            layers=self.layers,
            cache=cache,
            progress=progress,
            processes=self.processes,
            watcher=predictor.watcher,
        )
        return encoded, predictor.predict(encoded, self.encoder), cost

    def frame(self, encoded: Encoded, prediction: Prediction) -> pd.DataFrame:
        return prediction_frame(self.package.task, prediction, self.package.policy.apply(encoded, prediction))

    def _holds_arrays(self, data: Any) -> bool:
        return self.reader(Columns()).holds_arrays(data)

    def _read(self, data: Any, name: str, columns: Columns, labels: Labels, label_map: Any = None) -> Split:
        coarse = None if label_map is None else read_label_map(label_map, self.package.task)
        return self.reader(columns).split(data, name, self.package.task, labels, coarse)

    def _pass(self, split: Split, *, cache: bool, progress: Progress) -> tuple[Found, Cost]:
        encoded, prediction, cost = self.run(split, cache=cache, progress=progress)
        return (encoded, prediction), cost

    def _stand_in(self) -> Found:
        task, model = self.package.task, self.encoder.model
        if model is None:
            return self.run(Split("input", Rows(scores=np.zeros((1, task.width))), None))[:2]
        check_takes_text(model, "The input")
        text = prompt_of("Is it?", ["no", "yes"], task.labels) if task.options else "A text."
        return self.run(Split("input", Rows(), TextInputs([text])))[:2]

    def _frame(self, found: Found) -> pd.DataFrame:
        return self.frame(*found)

    def _logits(self, found: Found) -> Tensor:
        return found[0].logits

    def _assess(self, results: Results, split: Split, found: Found, groups: Tensor) -> None:
        assess_package(results, self.package, replace(found[0], groups=groups), found[1], split.rows.coarse)
