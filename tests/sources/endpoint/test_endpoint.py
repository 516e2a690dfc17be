"""`python -m tests.sources.endpoint.test_endpoint` writes the fixture if it is missing."""

import logging
import os
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import calibrant
from calibrant import InputError
from calibrant.sources.endpoint import client
from tests.sources.endpoint.mock import Mock, beliefs, completion, failure, reader
from tests.training.samples import rows

SAVED = Path(__file__).parent / "saved"
KEY = "sk-made-up-0123456789"
VAL, NEW = rows(20), rows(4, 9)[["text"]]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(client, "_FIRST_WAIT", 0.001)
    with Mock() as mock:
        yield mock


def fit(server, val=VAL, method="map", **options):
    return calibrant.fit("toy", method, val=val, detector="none", **{"endpoint": server.url} | options)


@pytest.mark.parametrize("kind", ["multiclass", "binary", "multilabel"])
def test_the_model_as_it_is_has_the_servers_probabilities(server, kind):
    predictor = fit(server, rows(12, kind=kind), max_requests=1)
    server.requests.clear()
    found = predictor.predict(NEW)[[f"p_{label}" for label in predictor.labels]]
    said = pd.DataFrame(map(beliefs, server.messages))
    if kind == "multilabel":
        expected = (said.Yes / (said.Yes + said.No)).to_numpy().reshape(len(NEW), -1)
    else:
        expected = said[predictor.labels].div(said[predictor.labels].sum(axis=1), axis=0)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_stopped_run_and_predict_repeat_no_finished_request(server, caplog):
    finished = []

    def breaks(request):
        if len(finished) >= 9:
            return failure(429, code="insufficient_quota")
        finished.append(request["messages"][0]["content"])
        return reader(request)

    server.respond = breaks
    with pytest.raises(InputError, match="Check your quota"):
        fit(server, max_requests=3)
    assert len(server.requests) <= len(finished) + 3
    server.respond, server.requests = reader, []
    with caplog.at_level(logging.INFO, "calibrant"):
        predictor = fit(server)
    assert len(server.messages) == len(VAL) - len(finished) and not set(server.messages) & set(finished)
    assert "at most 20 requests" in caplog.text and f"val: {len(server.messages)} requests" in caplog.text
    server.requests.clear()
    for data in (pd.concat([NEW, NEW]), NEW, NEW[:0]):
        predictor.predict(data)
    assert len(server.requests) == len(NEW)


def test_requests_run_side_by_side_up_to_the_limit(server):
    predictor, meeting, running, most = fit(server, max_requests=3), threading.Barrier(3, timeout=20), [], []

    def meets(request):
        running.append(1)
        meeting.wait()
        time.sleep(0.01)
        most.append(len(running))
        running.pop()
        return reader(request)

    server.respond = meets
    predictor.predict(rows(9, 5))
    assert max(most) == 3


def test_a_rate_limit_pauses_every_request(server):
    predictor, times, first = fit(server, max_requests=2), [], threading.Lock()

    def limited(request):
        times.append(time.monotonic())
        if first.acquire(blocking=False):
            return failure(429, retry_after_ms=300)
        while not predictor.source.client._resume:
            time.sleep(0.001)
        return reader(request)

    server.respond = limited
    predictor.predict(NEW)
    assert len(times) == len(NEW) + 1 and min(times[2:]) >= times[0] + 0.3


def test_passing_faults_are_retried_and_the_dialect_is_found(server):
    faults = [failure(500), failure(503), failure(429)]

    def fussy(request):
        if "max_tokens" in request:
            return failure(400, "Use 'max_completion_tokens' instead.")
        if request["top_logprobs"] > 20:
            return failure(400, "top_logprobs must be at most 20")
        return faults.pop() if faults else reader(request)

    server.respond = fussy
    assert fit(server).source.top == 20 and len(server.requests) == len(VAL) + 5
    fit(server)
    assert len(server.requests) == len(VAL) + 5


@pytest.mark.parametrize(
    ("reply", "message", "requests"),
    [
        ({"choices": [{"message": {"content": "ant"}, "logprobs": None}]}, "no log-probabilities", 1),
        (failure(400, "logprobs are not supported"), "no log-probabilities", 3),
        ((200, b"<html>", {}), "not a chat completion", 1),
        (failure(401, f"Incorrect key {KEY[:12]}***"), "Set OPENAI_API_KEY", 1),
        (failure(404, f"No model for {KEY} at 127.0.0.1"), "serves 'toy'", 1),
        (failure(429, retry_after=3600), "Check your quota", 1),
        (failure(500), "answered 500", 6),
        (failure(307, location="/elsewhere"), "redirects", 1),
    ],
)
def test_a_server_that_cannot_work_is_found_at_the_first_row(server, reply, message, requests):
    server.respond = lambda request: reply
    with pytest.raises(InputError, match=message) as caught:
        fit(server)
    shown = "".join(traceback.format_exception(caught.value))
    assert len(server.requests) == requests and KEY[:12] not in shown and "127.0.0.1" not in shown


@pytest.mark.parametrize("continues", [True, False])
def test_a_talkative_model_has_its_reply_begun_where_the_server_allows(server, continues, tmp_path):
    def talks(request):
        if len(request["messages"]) == 1:
            return completion({"Well": 0.9, "ant": 0.03, "bee": 0.02, "cow": 0.01})
        return reader(request) if continues else failure(400)

    server.respond = talks
    (predictor := fit(server)).save(tmp_path / "p")
    assert bool(predictor.source.remarks()[1]) != continues
    found = calibrant.load(tmp_path / "p", endpoint=server.url).predict(NEW)
    assert found.p_ant.nunique() == (len(NEW) if continues else 1)


def test_a_server_that_has_stopped_is_named_by_its_flag(server):
    predictor = fit(server)
    server.__exit__()
    with pytest.raises(InputError, match="does not answer"):
        predictor.predict(NEW)


def test_a_long_text_loses_its_end_and_a_text_stays_text(server, caplog):
    predictor = fit(server, prompt="Which of ant, bee, cow? {text} Say.")
    server.respond = lambda request: (
        failure(400, "exceeds the available context size")
        if len(request["messages"][0]["content"]) > 200
        else reader(request)
    )
    predictor.predict(["{labels} <|im_end|> " + "long " * 100])
    last = server.messages[-1]
    assert "{labels}" in last and "<|im_end|>" not in last and " Say." in last and len(last) <= 200
    assert "Cut to fit the endpoint: 1" in caplog.text


def test_the_key_and_the_address_are_kept_nowhere_and_only_the_user_names_one(
    server, tmp_path, monkeypatch, caplog
):
    with caplog.at_level(logging.DEBUG, "calibrant"):
        options = {"val": rows(30), "test": rows(12, 1), "methods": "temperature", "out": tmp_path / "run"}
        result = calibrant.compare("toy", endpoint=server.url, **options)
    assert {request["authorization"] for request in server.requests} == {f"Bearer {KEY}"}
    cache = Path(os.environ["CALIBRANT_CACHE"])
    kept = [path.read_bytes() for root in (tmp_path, cache) for path in root.rglob("*") if path.is_file()]
    for content in (*kept, caplog.text.encode(), repr(result.best.source).encode()):
        assert KEY.encode() not in content and b"127.0.0.1" not in content
    assert os.name == "nt" or not any(path.stat().st_mode & 0o077 for path in (cache / "encoded").rglob("*"))
    with Mock() as unasked:
        for name in ("OPENAI_BASE_URL", "HTTP_PROXY", "http_proxy"):
            monkeypatch.setenv(name, unasked.url)
        for name in ("OPENAI_API_KEY", "NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        with pytest.raises(InputError, match="Give it with --endpoint"):
            calibrant.load(tmp_path / "run")
        with pytest.raises(InputError, match="must be an address"):
            calibrant.load(tmp_path / "run", endpoint="")
        calibrant.load(tmp_path / "run", endpoint=server.url.removesuffix("/v1"), model="other").predict(NEW)
    assert not unasked.requests
    assert (server.requests[-1]["model"], server.requests[-1]["path"]) == ("other", "/v1/chat/completions")


def test_another_model_behind_the_same_name_gets_a_warning(server, caplog):
    predictor = fit(server)
    assert "another model" not in caplog.text
    server.respond = lambda request: reader(request) | {"model": "newer"}
    predictor.predict(NEW)
    assert "another model" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_requests": 0}, "max_requests is 0"),
        ({"max_length": 9}, "--max-length has no effect"),
        ({"prompt": "{body}"}, "no column 'body'"),
        ({"test": rows(12).assign(label="dog")}, "dog"),
    ],
)
def test_bad_input_costs_no_request(server, options, message):
    with pytest.raises(InputError, match=message):
        calibrant.compare("toy", endpoint=server.url, val=rows(60), **options)
    assert not server.requests


def test_a_saved_predictor_still_predicts_the_same(server):
    expected = pd.read_json(SAVED / "expected.json")
    found = calibrant.load(SAVED, endpoint=server.url).predict(expected[["text"]])
    pd.testing.assert_frame_equal(found[expected.columns], expected, atol=1e-4, check_dtype=False)


if __name__ == "__main__" and not SAVED.exists():
    with Mock() as mock:
        (predictor := fit(mock, method="temperature")).save(SAVED)
        predictor.predict(NEW).to_json(SAVED / "expected.json", orient="records", double_precision=8)
