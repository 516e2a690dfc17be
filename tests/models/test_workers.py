"""Batches run side by side, against the same batches run in turn."""

import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from calibrant.core.errors import InputError
from calibrant.models import open_model
from calibrant.models.inputs import TextInputs
from calibrant.models.internals.anatomy import Anatomy
from calibrant.models.running import batching
from calibrant.models.running.workers import side_by_side, worker_count
from tests.tiny_models import tiny_module, tiny_tokenizer

pytestmark = pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="torch has no OpenMP here")
_DRAW = random.Random(0)
TEXTS = TextInputs(["".join(_DRAW.choices("abcdefgh ", k=_DRAW.randint(3, 20))) for _ in range(200)])


@pytest.fixture(autouse=True)
def two_threads_and_small_batches(monkeypatch):
    monkeypatch.setattr(batching, "CPU_TOKENS", 64)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def opened(module):
    model = open_model(module, tokenizer=tiny_tokenizer("roberta"), device="cpu")
    model.inspect(TEXTS)
    return model


def threads_used(monkeypatch):
    """The name of each thread that runs a batch, with torch's number of threads there."""
    seen, run = set(), Anatomy.run

    def noted(*args, **options):
        seen.add((threading.current_thread().name, torch.get_num_threads()))
        return run(*args, **options)

    monkeypatch.setattr(Anatomy, "run", noted)
    return seen


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta"])
def test_workers_give_what_one_thread_gives(family, monkeypatch):
    model, done = opened(tiny_module(family)), []
    seen = threads_used(monkeypatch)
    shared = model.encode(TEXTS, cache=False, progress=lambda _, rows, total: done.append(rows)).encoded
    assert seen == {("calibrant_0", 1), ("calibrant_1", 1)}
    assert done == sorted(done) and done[-1] == len(TEXTS)
    torch.set_num_threads(1)
    alone = model.encode(TEXTS, cache=False).encoded
    assert torch.equal(shared.logits, alone.logits) and torch.equal(shared.features, alone.features)
    assert alone.layers and all(torch.equal(shared.layers[name], own) for name, own in alone.layers.items())


def test_the_number_of_threads_is_left_as_it_was():
    opened(tiny_module("bert")).encode(TEXTS, cache=False)
    with ThreadPoolExecutor(1) as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 2


def test_a_users_hook_is_called_from_the_users_thread():
    module, callers = tiny_module("bert"), set()
    module.bert.embeddings.register_forward_hook(lambda *_: callers.add(threading.current_thread()))
    opened(module).encode(TEXTS, cache=False)
    assert callers == {threading.current_thread()}


@pytest.mark.parametrize(
    ("threads", "jobs", "count"), [(2, 7, 1), (2, 8, 2), (1, 99, 1), (6, 17, 3), (2, 0, 1)]
)
def test_workers_share_the_threads_evenly(threads, jobs, count):
    torch.set_num_threads(threads)
    assert worker_count(jobs) == count


def test_the_first_error_is_raised_and_no_worker_outlives_it():
    def work(job):
        if job >= 3:
            raise InputError(f"job {job}")

    before = set(threading.enumerate())
    with pytest.raises(InputError, match="job 3"), side_by_side([work, work], range(50)) as results:
        list(results)
    assert set(threading.enumerate()) <= before


def test_a_thread_that_outlives_the_main_one_works_alone():
    script = """
import threading, torch
from calibrant.models.running.workers import worker_count
torch.set_num_threads(2)
print(worker_count(99))
threading.Thread(target=lambda: (threading.main_thread().join(), print(worker_count(99)))).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["2", "1"]
