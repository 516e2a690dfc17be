"""What a saved predictor holds."""

from dataclasses import dataclass

from calibrant.core.method import FittedMethod
from calibrant.core.records import Record
from calibrant.core.task import Task
from calibrant.data import Columns, ScoreKind
from calibrant.decisions.policy import Policy


@dataclass(frozen=True)
class ModelReference(Record, tag="model-reference"):
    """Where a model is, and the fingerprints that it must have.

    `source` is a hub name or an absolute folder, a folder inside the predictor's if `included`, or None for a
    module that was only ever in memory. `adapter` is the same for its adapter, if `adapter_fingerprint` says
    that it has one. `revision` and `adapter_revision` are their commits on the hub, and a name that has one may
    go on with a folder in the repository. `dtype` is the precision to run in, or None to go by the device.
    `edition` says how rows were read: see `Network.follow_edition`.
    """

    name: str
    source: str | None
    included: bool
    fingerprint: str
    tokenizer_fingerprint: str | None
    max_length: int | None
    adapter: str | None = None
    adapter_fingerprint: str | None = None
    revision: str | None = None
    adapter_revision: str | None = None
    dtype: str | None = "auto"
    edition: int = 1


@dataclass(frozen=True)
class Package(Record, tag="package"):
    """A fitted method with its decision rules. `baseline` is the model as it is, for `evaluate` to compare with.

    `models` holds the model and then any ensemble members. It is empty if the inputs are `scores`.
    """

    task: Task
    method: str
    predictor: FittedMethod
    baseline: FittedMethod
    policy: Policy
    columns: Columns
    scores: ScoreKind | None
    models: tuple[ModelReference, ...]
