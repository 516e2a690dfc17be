"""A saved `fuse` predictor at work: on new rows, and on labelled ones."""

from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from calibrant import metrics
from calibrant.commands.fuse.findings import ClassScorer
from calibrant.core.encoded import Encoded, Progress
from calibrant.core.errors import InputError
from calibrant.core.prediction import Prediction
from calibrant.core.results import Results
from calibrant.core.task import Task
from calibrant.data import Columns
from calibrant.decisions.drift.rule import Drift
from calibrant.decisions.policy import Policy
from calibrant.models import Model, is_tensor_data
from calibrant.serving.deployed import LoadOptions
from calibrant.serving.service import TaskService
from calibrant.sources.encoding import Cost, Encoder
from calibrant.sources.features.reading import Featuriser, open_rows
from calibrant.sources.frames import prediction_frame
from calibrant.sources.reading import Labels, Split
from calibrant.sources.references import reopen, with_adapter
from calibrant.storage.fuse import FusionPackage
from calibrant.storage.package import ModelReference


def class_frame(task: Task, prediction: Prediction) -> pd.DataFrame:
    return prediction_frame(task, prediction, Policy(task).apply(Encoded(prediction.mean), prediction))


def as_items(scaled: Tensor, groups: Tensor) -> Encoded:
    return Encoded(scaled[:, :0], scaled, groups=groups)


class DeployedFusion(TaskService[FusionPackage, Tensor]):
    """A package with its model open, if it has one. A pass gives the scaled features."""

    def __init__(self, package: FusionPackage, model: Model | None) -> None:
        super().__init__(package, Encoder(package.task, () if model is None else (model,)))
        self._featuriser = Featuriser(package.task, model, package.features, package.columns)

    @staticmethod
    def open(package: FusionPackage, folder: Path, options: LoadOptions) -> "DeployedFusion":
        def opener(source: Any, reference: ModelReference) -> Model:
            from calibrant.models.embedding import open_embedder  # It imports transformers.

            adapter = options.adapter
            if reference.adapter_fingerprint is not None:
                source, adapter = with_adapter(reference, folder, source, adapter, "--adapter")
            return open_embedder(source, adapter=adapter, **options.for_model(reference))

        if options.model is not None and not package.models:
            raise InputError(
                f"{folder} was fitted on a table of numbers, so it takes no model. Leave it out."
            )
        models = reopen(package.models, folder, options.model, options.member, opener)
        return DeployedFusion(package, models[0] if models else None)

    @property
    def _input_columns(self) -> list[str | None]:
        return [self.package.columns.text, *self.package.features]

    def _holds_arrays(self, data: Any) -> bool:
        return is_tensor_data(data)

    def _read(self, data: Any, name: str, columns: Columns, labels: Labels, label_map: Any = None) -> Split:
        if label_map is not None:
            raise InputError("A predictor from fuse takes no --label-map. Give rows with its own labels.")
        opened = open_rows(
            data, name, labels, has_model=bool(self.package.models), names=self.package.features
        )
        return self._featuriser.read(opened, name, columns, labels)

    def _pass(self, split: Split, *, cache: bool, progress: Progress) -> tuple[Tensor, Cost]:
        features, cost = self._featuriser.features(split, cache=cache, progress=progress)
        return self.package.scaling(features), cost

    def _stand_in(self) -> Tensor:
        return torch.zeros_like(self.package.scaling.centre, dtype=torch.float64)[None]

    def _frame(self, found: Tensor) -> pd.DataFrame:
        return class_frame(self.package.task, self.package.classifier.predict(found))

    def _assess(self, results: Results, split: Split, found: Tensor, groups: Tensor) -> None:
        task, seed = self.package.task, results["seed"]
        policy = Policy(task, (Drift({"distance": self.package.usual}, self.package.likeness),))
        prediction = self.package.classifier.predict(found)
        drift = policy.monitor(as_items(found, groups), prediction)["drift"]
        entry: Results = {"status": "ok", "reason": None, "passes": len(self.package.models)}
        results |= {"methods": {self.method: entry}, "drift": drift}
        if split.rows.targets is None:
            results["verdict"] = f"{drift['statement']} With no labels, the predictor's accuracy is unknown."
            return
        targets = torch.tensor(split.rows.targets)
        scorer = ClassScorer(task, targets, groups=groups, seed=seed)
        entry["metrics"] = {"test": (scores := scorer.score(prediction).estimates)}
        results["splits"]["test"]["base_rate_nll"] = scorer.base_rate_nll
        results["reliability"] = {
            "test": {self.method: metrics.reliability(task, prediction, targets, groups)}
        }
        results["verdict"] = (
            f"{drift['statement']} With {self.method}, accuracy is {scores['accuracy']['value']:.1%}, "
            f"NLL {scores['nll']['value']:.4f} and calibration error {scores['ece']['value']:.1%}."
        )
        results["warnings"] = scorer.base_rate_warning(self.method, scores)
