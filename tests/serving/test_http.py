"""The server against `predict`, over a real socket where that matters."""

import asyncio
import json
import logging
import os
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import numpy as np
import pandas as pd
import pytest
import torch
from fastapi.testclient import TestClient
from huggingface_hub import InferenceClient
from prometheus_client.parser import text_string_to_metric_families
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import calibrant
from calibrant.serving.http.app import make_app
from calibrant.serving.http.batcher import Batcher
from tests.sources import cases
from tests.tiny_models import tiny_classifier
from tests.training.samples import rows

TEXTS = rows(12, 5)["text"].tolist()


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    model = tiny_classifier(tmp_path_factory.mktemp("model"), labels=("ant", "bee", "cow"))
    val = rows(300).rename(columns={"text": "message"})
    return calibrant.fit(model, val=val, method="temperature", set_coverage=0.8, false_alarm=0.3)


@pytest.fixture(scope="module")
def expected(predictor):
    return predictor.predict(TEXTS).to_dict("records")


@contextmanager
def serving(predictor, max_body=10_000, max_queue=64, **options):
    with TestClient(make_app(predictor, max_body, max_queue, **options)) as client:
        yield client


@pytest.fixture(scope="module")
def client(predictor):
    with serving(predictor) as found:
        yield found


def check(entries, row):
    scores = {name[2:]: value for name, value in row.items() if name.startswith("p_")}
    assert {entry["label"]: entry["score"] for entry in entries} == pytest.approx(scores, abs=1e-5)
    assert [entry["label"] for entry in entries] == sorted(scores, key=scores.get, reverse=True)
    assert all(entries[0][name] == row[name] for name in ("prediction", "set", "ood") if name in row)


def metrics_of(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


class Gate:
    """Holds the predictor's first run, so that requests pile up behind it."""

    def __init__(self, predictor, monkeypatch):
        self.entered, self.opened, self.sizes, run = threading.Event(), threading.Event(), [], predictor.run

        def held(split, **options):
            self.sizes.append(len(split))
            self.entered.set()
            assert self.opened.wait(20)
            if "crash" in split.inputs.texts:
                raise KeyError("crash")
            return run(split, **options)

        monkeypatch.setattr(predictor, "run", held)


def until(condition):
    for _ in range(2000):
        if found := condition():
            return found
        time.sleep(0.01)
    raise TimeoutError


@pytest.mark.parametrize(
    "form", [str, lambda t: [t], lambda t: {"message": t, "id": 7}, lambda t: {"text": t}]
)
def test_one_row_and_a_batch_get_the_predictions(client, expected, form):
    check(client.post("/predict", json={"inputs": form(TEXTS[0])}).json(), expected[0])
    route = "/" if form is str else "/predict"
    batch = client.post(route, json={"inputs": list(map(form, TEXTS))}).json()
    for entries, row in zip(batch, expected, strict=True):
        check(entries, row)


def test_raw_scores_are_logits_and_top_k_keeps_the_best(client, expected):
    raw = client.post("/predict", json={"inputs": TEXTS[0], "raw_scores": True}).json()
    probs = torch.tensor([entry["score"] for entry in raw]).softmax(0).tolist()
    check([entry | {"score": p} for entry, p in zip(raw, probs, strict=True)], expected[0])
    parameters = {"top_k": 2, "function_to_apply": "none"}
    assert client.post("/", json={"inputs": TEXTS[0], "parameters": parameters}).json() == [raw[:2]]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"{", "Invalid JSON"),
        (b"[" * 5000, "Invalid JSON"),
        (b'{"inputs": "\\ud83d"}', "Invalid JSON"),
        ({"text": "a"}, "inputs: Field required"),
        ({"inputs": []}, "has 0 rows"),
        ({"inputs": [["a"]] * 65}, "from 1 to 64"),
        ({"inputs": ["a", "b"]}, "is one pair"),
        ({"inputs": [["a"], [" "]]}, "Row 2 has"),
        ({"inputs": 3}, "Send a text"),
        ({"inputs": {"body": "a few words"}}, "lacks 'message'"),
        ({"inputs": {"text": "a", "text_pair": "b"}}, "reads one text"),
        ({"inputs": [{"message": "a"}, {"message": "a", "id": 1}]}, "other columns"),
        ({"inputs": "a " * 2000, "truncate": False}, "longer than the model reads"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_422_and_a_reason(client, body, words):
    reply = client.post("/predict", content=body if isinstance(body, bytes) else json.dumps(body))
    assert (reply.status_code, reply.json()["error_type"]) == (422, "Validation")
    assert words in reply.json()["error"]


def test_a_large_body_gets_413_even_if_its_length_is_not_declared(client):
    body = json.dumps({"inputs": "a " * 5000}).encode()
    assert [client.post("/predict", content=c).status_code for c in (body, iter([body]))] == [413, 413]
    assert client.post("/predict", json={"inputs": "a " * 2000}).status_code == 200


def test_a_path_is_only_a_text(client, predictor, tmp_path):
    rows(5).to_csv(path := tmp_path / "rows.csv", index=False)
    check(client.post("/predict", json={"inputs": str(path)}).json(), predictor.predict([str(path)]).iloc[0])


def test_waiting_requests_share_a_batch_and_faults_stay_with_their_own(
    predictor, expected, monkeypatch, caplog
):
    with serving(predictor, max_queue=12) as client, ThreadPoolExecutor(13) as pool:
        gate = Gate(predictor, monkeypatch)

        def post(text):
            return client.post("/predict", json={"inputs": text})

        first = pool.submit(post, TEXTS[0])
        assert gate.entered.wait(20)
        others = pool.map(post, ["crash", *TEXTS[1:]])
        until(lambda: metrics_of(client)["calibrant_queue_rows",] == 12)
        refused = post(TEXTS[0])
        gate.opened.set()
        failed, *replies = others
        found = metrics_of(client)
    assert (refused.status_code, refused.json()["error_type"], failed.status_code) == (429, "Overloaded", 424)
    assert gate.sizes[:2] == [1, 12]
    for reply, row in zip([first.result(), *replies], expected, strict=True):
        check(reply.json(), row)
    assert "KeyError" in caplog.text
    assert "crash" not in caplog.text
    assert 0 < found["calibrant_ood_share",] == np.mean([row["ood"] for row in expected]) < 1
    assert [found["calibrant_requests_total", status] for status in ("200", "424", "429")] == [12, 1, 1]


def test_a_batch_is_bounded_and_survives_a_cancelled_request():
    batches = []

    async def run():
        batcher = Batcher(lambda jobs: batches.append(jobs) or [job.upper() for job in jobs], 4, 100)
        tasks = [asyncio.create_task(batcher.submit(job)) for job in ("ab", "c", "de", "f")]
        await asyncio.sleep(0)
        tasks.pop(0).cancel()
        return await asyncio.gather(*tasks)

    assert asyncio.run(run()) == ["C", "DE", "F"]
    assert batches == [["ab", "c"], ["de", "f"]]


@pytest.mark.parametrize("asked", [False, True])
def test_texts_are_logged_only_if_asked(predictor, caplog, asked):
    with serving(predictor, log_texts=asked) as client, caplog.at_level(logging.DEBUG, "calibrant"):
        client.post("/predict", json={"inputs": "my secret"})
    assert ("my secret" in caplog.text) == asked


def test_it_describes_itself(client):
    info = client.get("/info").json()
    assert info["model_type"]["classifier"]["id2label"] == {"0": "ant", "1": "bee", "2": "cow"}
    assert (info["columns"], info["max_client_batch_size"]) == (["message"], 64)
    assert [client.get(route).status_code for route in ("/health", "/docs")] == [200, 200]
    described = client.get("/openapi.json")
    assert set(described.json()["paths"]) == {"/", "/predict", "/health", "/info", "/metrics"}
    assert "$defs" not in described.text


def test_scores_come_as_objects_or_as_lists(tmp_path):
    job = cases.scores(tmp_path)
    given = job.test[list("abc")][:4]
    wanted = job.result.best.predict(given).to_dict("records")
    with serving(job.result.best) as client:
        for inputs in (given.to_dict("records"), given.to_numpy().tolist()):
            for entries, row in zip(
                client.post("/predict", json={"inputs": inputs}).json(), wanted, strict=True
            ):
                check(entries, row)
                assert entries[0]["abstain"] == row["abstain"]
        assert metrics_of(client)["calibrant_abstain_share",] == np.mean([row["abstain"] for row in wanted])
        for bad in ("scores.csv", [1, 2], [1, "x", 3], {"a": 1, "b": "x", "c": 2}):
            assert client.post("/predict", json={"inputs": bad}).status_code == 422


def test_a_regressor_of_tensors_gives_its_value():
    generator = torch.Generator().manual_seed(0)
    inputs, model = torch.randn(60, 3, generator=generator), torch.nn.Linear(3, 1)
    val = inputs, inputs.sum(1)
    fitted = calibrant.fit(model, val=val, task="regression", method="temperature")
    with serving(fitted) as client:
        (entry,) = client.post("/predict", json={"inputs": [1, 2, 3]}).json()
    wanted: pd.Series = fitted.predict(torch.tensor([[1.0, 2, 3]])).iloc[0]
    assert (entry["score"], entry["std"]) == pytest.approx((wanted["prediction"], wanted["std"]))


def test_an_estimator_of_texts_takes_texts():
    train, val = rows(60, 1), rows(90)
    model = make_pipeline(CountVectorizer(), LogisticRegression()).fit(train["text"], train["label"])
    fitted = calibrant.fit(model, val=(val["text"].tolist(), val["label"]), method="temperature")
    with serving(fitted) as client:
        check(client.post("/predict", json={"inputs": TEXTS[0]}).json(), fitted.predict(TEXTS).iloc[0])


def test_a_port_that_is_taken_is_reported_before_the_predictor_is_read():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(calibrant.InputError, match="--port"):
        calibrant.serve("absent", port=taken.getsockname()[1])


def test_it_serves_localhost_and_finishes_its_work_on_sigterm(predictor, expected, monkeypatch, caplog):
    def refuses(port):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) != 0

    def use():
        address = until(lambda: re.search(r"http://127\.0\.0\.1:(\d+)", caplog.text))
        with ThreadPoolExecutor(1) as inner:
            try:
                found = InferenceClient(address[0], token="unused").text_classification(TEXTS[0], top_k=2)
                gate = Gate(predictor, monkeypatch)
                slow = inner.submit(
                    httpx2.post, f"{address[0]}/predict", json={"inputs": TEXTS[1]}, timeout=20
                )
                assert gate.entered.wait(20)
            finally:
                os.kill(os.getpid(), signal.SIGTERM)
            until(lambda: refuses(int(address[1])))
            gate.opened.set()
        return found, slow.result().json()

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with caplog.at_level(logging.INFO, "calibrant"), ThreadPoolExecutor(1) as pool:
        using = pool.submit(use)
        calibrant.serve(predictor, port=0)
        found, slow = using.result()
    assert (len(found), found[0].label) == (2, expected[0]["prediction"])
    assert found[0].score == pytest.approx(expected[0]["confidence"], abs=1e-5)
    check(slow, expected[1])
