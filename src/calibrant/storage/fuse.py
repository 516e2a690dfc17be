"""What a saved `fuse` predictor holds."""

from dataclasses import dataclass

from torch import Tensor

from calibrant.core.records import Record
from calibrant.core.task import Task
from calibrant.data import Columns
from calibrant.methods.fusion.classifier import Classifier
from calibrant.sources.features.scaling import Scaling
from calibrant.storage.package import ModelReference


@dataclass(frozen=True)
class FusionPackage(Record, tag="fusion-package"):
    """The features come from the one model in `models`, or from the table columns named in `features`.

    `usual` and `likeness` describe the fitted rows' distances from their centre, to test new rows for drift.
    """

    task: Task
    method: str
    scaling: Scaling
    classifier: Classifier
    usual: Tensor
    columns: Columns
    features: tuple[str, ...]
    models: tuple[ModelReference, ...]
    likeness: float = 0.0
