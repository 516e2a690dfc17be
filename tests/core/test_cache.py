"""The cache is private, and stays under its limit without touching what is not its own."""

import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from filelock import FileLock

from calibrant.core.cache import cache_folder, grown, read_entry, write_entry
from calibrant.core.errors import InputError
from calibrant.models.cache import TensorCache, digest

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes")


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("CALIBRANT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CALIBRANT_CACHE_GB", "1e-5")  # 10,000 bytes
    return tmp_path / "cache"


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def age(path, hours):
    os.utime(path, (time.time() - 3600 * hours,) * 2)


def entry(number):
    return TensorCache(number).path(digest(number))


def size(root):
    return sum(path.stat().st_size for path in root.rglob("*") if path.is_file())


@posix
def test_all_that_is_written_is_private(root):
    TensorCache(digest("model")).put(digest("question"), {"states": torch.zeros(2)})
    found = [root, *root.rglob("*")]
    assert sum(path.is_file() for path in found) == 1
    assert not any(mode(path) & 0o077 for path in found)


@posix
@pytest.mark.parametrize("shared", [False, True])
def test_an_open_cache_is_closed_but_not_a_folder_that_has_other_uses(root, shared):
    for folder in (root, root / "answers", *[root / "notes"] * shared):
        folder.mkdir()
        folder.chmod(0o755)
    assert mode(cache_folder("encoded")) == mode(root / "answers") == 0o700
    assert mode(root) == (0o755 if shared else 0o700)
    assert not shared or mode(root / "notes") == 0o755


def test_what_was_used_longest_ago_goes_first(root):
    for number in range(4):
        write_entry(entry(number), bytes(2000))
        age(entry(number), 10 - number)
    read_entry(entry(0))
    write_entry(entry(4), bytes(4000))
    assert [entry(number).exists() for number in range(5)] == [True, False, False, True, True]
    assert not entry(1).parent.exists()


def test_small_entries_never_pass_the_limit(root):
    store = TensorCache(digest("model"))
    for number in range(100):
        store.put(digest(number), {"states": torch.zeros(50)})
        assert size(root) <= 10_000
    assert size(root) > 8000


def test_nothing_of_anyone_else_is_deleted(root, tmp_path):
    write_entry(entry(0), b"old")
    places = ["notes.txt", "encoded/mine.safetensors", "tokens/mine/a.npy", "data/cola/train.tsv"]
    foreign = [*(root / place for place in places), entry(0).with_name("mine.safetensors"), tmp_path / "a/b"]
    for path in foreign:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(20_000))
        age(path, 100), age(path.parent, 100)
    write_entry(entry(1), bytes(20_000))
    assert all(path.exists() for path in foreign)
    assert not entry(0).exists() and not entry(1).exists()


def test_tokens_go_only_when_no_run_uses_them(root):
    idle, read, locked = (cache_folder("tokens") / digest(number) for number in range(3))
    for folder in (idle, read, locked):
        folder.mkdir()
        (folder / "00000.npy").write_bytes(bytes(20_000))
        age(folder, 0.1 if folder is read else 5)
    with FileLock(locked.with_suffix(".lock")):
        grown(1e9)
    assert [folder.exists() for folder in (idle, read, locked)] == [False, True, True]


def test_writers_that_evict_each_other_read_whole_entries_or_none(root):
    def work(number):
        store, trace = TensorCache(digest(number % 3)), {"states": torch.full((300,), float(number))}
        store.put(digest(number), trace)
        found = store.get(digest(number))
        return found is None or torch.equal(found["states"], trace["states"])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(80)))
    assert size(root) <= 10_000


@pytest.mark.parametrize("limit", ["5GB", "-1", "nan"])
def test_a_limit_that_is_no_size_is_refused(root, monkeypatch, limit):
    monkeypatch.setenv("CALIBRANT_CACHE_GB", limit)
    with pytest.raises(InputError, match="CALIBRANT_CACHE_GB"):
        write_entry(entry(0), b"x")
