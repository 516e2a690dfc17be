"""The routes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from pydantic_core import to_json
from starlette.requests import ClientDisconnect

from calibrant.core.errors import InputError
from calibrant.serving.http.answering import Units, answer, warm_up
from calibrant.serving.http.batcher import Batcher
from calibrant.serving.http.metrics import Metrics
from calibrant.serving.http.refusals import Refusal
from calibrant.serving.http.replies import Entry, entries, squashing
from calibrant.serving.http.requests import Infer, Job, Parameters, Predict, RowReader, is_one_row, parse
from calibrant.serving.predictor import Predictor

log = logging.getLogger("calibrant")
_BATCH_ROWS = 256
_BODY_SECONDS = 30  # A client that stalls must not keep the server from stopping.
_REFUSALS = {
    413: "The body is too large.",
    422: "A row or an option is wrong.",
    424: "The predictor failed.",
    429: "The queue is full.",
}


class Service:
    def __init__(self, predictor: Predictor, max_body: int, max_queue: int, *, log_texts: bool) -> None:
        self._predictor, self._task = predictor, predictor.source.task
        self._max_body, self._most_rows, self._log_texts = max_body, min(_BATCH_ROWS, max_queue), log_texts
        self._reader = RowReader(predictor.source, self._most_rows)
        self._batcher, self._metrics = Batcher(self._work, _BATCH_ROWS, max_queue), Metrics()
        self._metrics.waiting.set_function(lambda: self._batcher.waiting)

    async def predict(self, request: Request) -> Response:
        """As text-embeddings-inference: a list of labels for one row, or a list of such lists for a batch."""
        return await self._respond(request, self._predict)

    async def infer(self, request: Request) -> Response:
        """As Hugging Face's inference API: a list of labels for each row, even if there is only one."""
        return await self._respond(request, self._infer)

    async def health(self) -> dict[str, str]:
        """The server listens only once the model is ready."""
        return {"status": "ok"}

    async def info(self) -> dict[str, Any]:
        """The model, its labels, the columns that a row needs, and the limits."""
        source, labels = self._predictor.source, self._predictor.labels
        names = {"id2label": dict(enumerate(labels)), "label2id": {name: i for i, name in enumerate(labels)}}
        name = source.name
        return {
            "model_id": Path(name).name if name and Path(name).is_absolute() else name,
            "model_type": {"classifier": names},
            "task": self._predictor.task,
            "method": self._predictor.method,
            "columns": list(self._reader.columns.values()),
            "max_input_length": getattr(source.models[0], "max_length", None) if source.models else None,
            "max_client_batch_size": self._most_rows,
            "max_body_bytes": self._max_body,
            "version": version("calibrant"),
        }

    async def metrics(self) -> Response:
        """For Prometheus, with the shares of predictions that abstain and that are flagged."""
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _predict(self, body: bytes) -> Any:
        asked = parse(Predict, body)
        alone = is_one_row(asked.inputs, pairs=True)
        rows = await self._answer([asked.inputs] if alone else asked.inputs, uncut=asked.truncate is False)
        found = [entries(self._task, units, raw=asked.raw_scores) for units in rows]
        return found[0] if alone else found

    async def _infer(self, body: bytes) -> Any:
        is_file = self._reader.takes_files and not body.lstrip().startswith(b"{")
        asked = Infer(inputs=body) if is_file else parse(Infer, body)
        options, usual = asked.parameters or Parameters(), squashing(self._task)
        if options.function_to_apply not in (None, "none", usual):
            raise InputError(f"The predictor was calibrated with {usual}. Leave function_to_apply out.")
        alone = is_one_row(asked.inputs, pairs=False)
        rows = await self._answer([asked.inputs] if alone else asked.inputs)
        raw = options.function_to_apply == "none"
        found = [entries(self._task, units, raw=raw)[: options.top_k] for units in rows]
        return found[0] if alone and self._reader.takes_files else found  # It nests the labels of texts only.

    async def _answer(self, inputs: list[Any], *, uncut: bool = False) -> list[Units]:
        rows = await self._batcher.submit(Job(self._reader.rows(inputs), uncut))
        self._metrics.count(rows)
        if self._log_texts:
            for given, units in zip(inputs, rows, strict=True):
                log.info(f"{given!r} → {[unit.get('prediction') for unit in units]}")
        return rows

    def _work(self, jobs: list[Job]) -> list[list[Units] | Exception]:
        self._metrics.batches.observe(sum(map(len, jobs)))
        return answer(self._predictor, jobs)

    async def _respond(self, request: Request, reply: Callable[[bytes], Awaitable[Any]]) -> Response:
        with self._metrics.seconds.time():
            try:
                status, found = 200, await reply(await self._body(request))
            except InputError as error:
                status, found = 422, Refusal(422, str(error)).body
            except Refusal as refusal:
                status, found = refusal.status, refusal.body
        self._metrics.requests.labels(status).inc()
        headers = {"Retry-After": "1"} if status == 429 else None
        return Response(to_json(found, inf_nan_mode="null"), status, headers, "application/json")

    async def _body(self, request: Request) -> bytes:
        body, size = bytearray(), int(request.headers.get("content-length", 0))
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                parts = request.stream()
                while size <= self._max_body and (part := await anext(parts, b"")):
                    body += part
                    size = max(size, len(body))
        except (TimeoutError, ClientDisconnect):
            raise Refusal(408, f"The body did not arrive within {_BODY_SECONDS} seconds.") from None
        if size > self._max_body:
            raise Refusal(413, f"The body is over {self._max_body:,} bytes. Send fewer or shorter rows.")
        return bytes(body)


def make_app(predictor: Predictor, max_body: int, max_queue: int, *, log_texts: bool = False) -> FastAPI:
    service = Service(predictor, max_body, max_queue, log_texts=log_texts)
    warm_up(predictor)
    app = FastAPI(title="calibrant", version=version("calibrant"), redoc_url=None)
    app.post("/predict", **_described(Predict))(service.predict)
    app.post("/", **_described(Infer))(service.infer)
    for route in (service.health, service.info, service.metrics):
        app.get(f"/{route.__name__}")(route)
    return app


def _described(body: type[BaseModel]) -> dict[str, Any]:
    """The routes read their own bodies, so as to stop at the limit, and FastAPI must be told their form."""
    schema = body.model_json_schema()
    for name, part in schema.pop("$defs", {}).items():
        schema["properties"][name.lower()] = part
    return {
        "response_model": list[Entry] | list[list[Entry]],
        "responses": {status: {"description": words} for status, words in _REFUSALS.items()},
        "openapi_extra": {
            "requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}
        },
    }
