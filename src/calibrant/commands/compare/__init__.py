"""`compare` and `fit`."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from calibrant.core.arguments import PathLike, as_list, as_names, decoding
from calibrant.data import Columns
from calibrant.decisions.targets import Targets
from calibrant.engine.choices import choice_of, choose_methods
from calibrant.engine.compare import run_compare
from calibrant.engine.fit import run_fit
from calibrant.engine.progress import progress_bar
from calibrant.engine.results import Comparison, check_output
from calibrant.engine.setup import Request
from calibrant.models.processes import sharing
from calibrant.serving.predictor import Predictor


@decoding
def compare(
    model: Any = None,
    *,
    val: Any,
    train: Any = None,
    test: Any = None,
    holdout: Any = None,
    unlabelled: Any = None,
    shift: Mapping[str, Any] | None = None,
    ood: Mapping[str, Any] | None = None,
    label_map: PathLike | Mapping[str, Sequence[str]] | None = None,
    scores: str | None = None,
    methods: str | Sequence[Any] | Mapping[str, Any] | None = None,
    config: PathLike | Mapping[str, Any] | None = None,
    select: str | None = None,
    keep_predictions: bool = False,
    adapter: PathLike | None = None,
    member: Any = None,
    min_accuracy: float | None = None,
    set_coverage: float | None = None,
    confidence: float = 0.9,
    false_alarm: float = 0.05,
    thresholds: str = "auto",
    detector: str = "default",
    task: str | None = None,
    labels: PathLike | Sequence[str] | None = None,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    max_length: int | None = None,
    layers: Sequence[str] | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    seed: int = 0,
    score_columns: str | Sequence[str] | None = None,
    encoding: str | None = None,
    revision: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
    out: PathLike | None = None,
) -> Comparison:
    """Run the model once, fit the methods, choose one by out-of-fold NLL on `val`, and score them all.

    `model` is a Hugging Face name, folder or model, or any `nn.Module`; leave it out and set `scores` to
    "logits" or "probs" for a model's saved outputs. Each split is a file, a glob, a DataFrame, a dataset, an
    (inputs, labels) pair or a DataLoader. With `out`, the report, results and predictor are written there.
    docs/api.md describes every argument.
    """
    request = replace(request_of(locals()), processes=sharing(device))
    choices = choose_methods(methods, config, select, has_members=bool(request.member))
    request.processes.on_main(lambda: check_output(out, "compare", predictor=True))
    with progress_bar() as progress:
        result = Comparison(
            *run_compare(request, choices, progress, select=select, keep_predictions=keep_predictions)
        )
    if out is not None:
        request.processes.on_main(lambda: result.save(out))
    return result


@decoding
def fit(
    model: Any,
    method: Any,
    *,
    val: Any,
    train: Any = None,
    holdout: Any = None,
    unlabelled: Any = None,
    scores: str | None = None,
    adapter: PathLike | None = None,
    member: Any = None,
    min_accuracy: float | None = None,
    set_coverage: float | None = None,
    confidence: float = 0.9,
    false_alarm: float = 0.05,
    thresholds: str = "auto",
    detector: str = "default",
    task: str | None = None,
    labels: PathLike | Sequence[str] | None = None,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    max_length: int | None = None,
    layers: Sequence[str] | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    seed: int = 0,
    score_columns: str | Sequence[str] | None = None,
    encoding: str | None = None,
    revision: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
) -> Predictor:
    """Fit one method, such as `calibrant.Laplace()` or "stack". The other arguments are those of `compare`.

    No rows are kept back for testing. With `scores`, pass None as the model.
    """
    request = request_of(locals())
    choice = choice_of(method)
    with progress_bar() as progress:
        return Predictor(run_fit(request, choice, progress))


def request_of(given: Mapping[str, Any]) -> Request:
    """Sort a public function's flat arguments into the records that the workflows take."""

    def pick(kind: Any) -> dict[str, Any]:
        return {f.name: given[f.name] for f in fields(kind) if given.get(f.name) is not None}

    columns = Columns(**{role: given[f"{role}_column"] for role in ("text", "text_pair", "label", "group")})
    columns = replace(columns, scores=as_names(given.get("score_columns")))
    sorted_out: dict[str, Any] = {
        "member": as_list(given.get("member")),
        "columns": columns,
        "targets": Targets(**pick(Targets)),
    }
    return Request(**pick(Request) | sorted_out | {key: given[key] for key in ("model", "val")})
