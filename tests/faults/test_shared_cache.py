"""Two processes that write the same shards of one cache at the same moments."""

import json
import os
import subprocess
import sys

import torch

from calibrant.core.cache import cache_folder
from calibrant.models import cache, open_model, tensor_rows
from tests.models.support import close, noise, seeded

OTHER_PROCESS = """
import os, torch
from calibrant.models import cache, open_model, tensor_rows
move, cache.SHARD_ROWS = os.replace, 3
os.replace = lambda *paths: (input("written\\n"), move(*paths))
torch.manual_seed(0)
rows = tensor_rows(torch.tensor({values}), "val", labelled=None)[0]
print(open_model(torch.nn.Linear(4, 2)).encode(rows).encoded.logits.tolist())
"""


def test_both_get_the_right_rows_and_leave_one_whole_copy(monkeypatch):
    x, module = noise(9, 4), seeded(lambda: torch.nn.Linear(4, 2))
    rows, met = tensor_rows(x, "val", labelled=None)[0], []
    command = [sys.executable, "-uc", OTHER_PROCESS.format(values=x.tolist())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:

        def meet(*paths, move=os.replace):
            """Each has written the shard, and neither has moved it into place."""
            met.append(other.stdout.readline())
            print(file=other.stdin, flush=True)
            move(*paths)

        monkeypatch.setattr(cache, "SHARD_ROWS", 3)
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", meet)
            ours = open_model(module).encode(rows)
        theirs = json.loads(other.communicate()[0])
    assert met == ["written\n"] * 3
    later = open_model(module).encode(rows)
    for logits in (ours.encoded.logits, torch.tensor(theirs), later.encoded.logits):
        close(logits, module(x).detach())
    assert later.computed == 0
    assert [path.suffix for path in cache_folder().rglob("*") if path.is_file()] == [".safetensors"] * 3
