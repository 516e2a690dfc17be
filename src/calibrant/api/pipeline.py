"""A predictor as a Transformers pipeline."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import pandas as pd
from transformers import TextClassificationPipeline

from calibrant.api.arguments import PathLike
from calibrant.api.loading import opened_predictor
from calibrant.api.predictor import Predictor
from calibrant.core.errors import InputError
from calibrant.models import TextInputs, huggingface
from calibrant.workflows.predict import Deployed

_ROWS_AT_ONCE = 256
_EXTRAS = ("std", "low", "high", "epistemic", "abstain", "set", "ood_score", "ood")


def pipeline(predictor: PathLike | Predictor) -> TextClassificationPipeline:
    """A `text-classification` pipeline whose scores are the predictor's probabilities.

    Each result also has the row's `abstain`, `ood` and the like, where the predictor has them.
    """
    opened = opened_predictor(predictor, model=None, adapter=None, member=None, device=None)
    model = opened._service.encoder.model if isinstance(opened._service, Deployed) else None
    if model is None or not model.takes_text or opened.task == "multiple-choice":
        raise InputError(
            "Only the predictor of a text classifier can be a pipeline. Use its predict instead."
        )
    with model.interior(TextInputs(["A short text."])) as inside, huggingface.quiet():
        if not inside.network.pretrained or inside.network.tokenizer is None:
            raise InputError(
                f"{model.name} is not a Transformers model with a tokenizer. Use predict instead."
            )
        parts = {"model": inside.module, "tokenizer": inside.network.tokenizer.inner}
        return _Calibrated(opened, device=inside.network.device, batch_size=_ROWS_AT_ONCE, **parts)


class _Calibrated(TextClassificationPipeline):
    """The predictor tokenises and batches, so the three stages pass rows rather than tensors."""

    def __init__(self, predictor: Predictor, **parts: Any) -> None:
        self._predictor = predictor
        super().__init__(task="text-classification", **parts)

    def __call__(self, inputs: Any, **options: Any) -> Any:
        # Transformers looks at a list's first item.
        return [] if isinstance(inputs, list) and not inputs else super().__call__(inputs, **options)

    def _sanitize_parameters(self, top_k: Any = "", **others: Any) -> tuple[dict, dict, dict]:
        for name in others.keys() - {"truncation", "padding"}:  # Both always happen.
            raise InputError(f"{name} would change what the predictor was calibrated on. Leave it out.")
        return {}, {}, {} if top_k == "" else {"top_k": top_k, "as_list": True}

    def preprocess(self, inputs: Any) -> dict[str, str]:
        row = dict(inputs) if isinstance(inputs, Mapping) else {"text": inputs}
        if not (
            row.keys() in ({"text"}, {"text", "text_pair"}) and all(isinstance(v, str) for v in row.values())
        ):
            raise InputError(
                f'The pipeline takes a text or {{"text": …, "text_pair": …}}, not {inputs!r:.80}.'
            )
        return row

    def _forward(self, model_inputs: dict[str, str]) -> dict[str, Any]:
        return self._records([model_inputs])[0]

    def _records(self, rows: list[dict[str, str]]) -> list[dict[str, Any]]:
        if len({len(row) for row in rows}) > 1:
            raise InputError("Some inputs have a text_pair and some do not. Give all of them alike.")
        pair = "text_pair" if "text_pair" in rows[0] else None
        frame = self._predictor.predict(pd.DataFrame(rows), text_column="text", text_pair_column=pair)
        return frame.to_dict("records")

    def postprocess(self, model_outputs: dict[str, Any], top_k: int | None = 1, as_list: bool = False) -> Any:
        labels, extras = self._predictor.labels, {k: model_outputs[k] for k in _EXTRAS if k in model_outputs}
        if self._predictor.task == "regression":
            keys = ["prediction"] if len(labels) == 1 else [f"prediction_{label}" for label in labels]
        else:
            keys = [f"p_{label}" for label in labels]
        scores = [
            {"label": label, "score": model_outputs[key]} | extras
            for label, key in zip(labels, keys, strict=True)
        ]
        scores.sort(key=lambda found: -found["score"])
        return scores[:top_k] if as_list else scores[0]

    def get_iterator(
        self, inputs: Any, num_workers: int, batch_size: int, _: dict, __: dict, postprocess_params: dict
    ) -> Iterator[Any]:
        remaining = iter(inputs)
        while rows := [self.preprocess(row) for row in islice(remaining, batch_size)]:
            yield from (self.postprocess(record, **postprocess_params) for record in self._records(rows))

    def save_pretrained(self, save_directory: PathLike, **_: Any) -> None:
        """Save the predictor with its model, for `calibrant.pipeline`. The model alone would be uncalibrated."""
        self._predictor.save(save_directory, include_model=True)
