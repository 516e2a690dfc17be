import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState
from hypothesis import given, settings
from hypothesis import strategies as st

from calibrant.core.errors import InputError
from calibrant.models.loading.provenance import Seen, read_seen
from calibrant.training.checkpoint import CHECKPOINT, read_checkpoint
from calibrant.training.loop import Schedule, train
from calibrant.training.machine import find_machine
from calibrant.training.record import read_run
from calibrant.training.supervised import Order
from calibrant.training.tokens import read_shards

FORMAT_1 = Path(__file__).parent / "format_1"


class Line:
    """Least squares on seven rows, in uneven micro-batches."""

    def __init__(self, val_losses=None):
        self.module = torch.nn.Linear(2, 1)
        self.module.load_state_dict({"weight": torch.tensor([[0.5, -0.5]]), "bias": torch.tensor([0.25])})
        self.x = torch.arange(14.0).reshape(7, 2).sin()
        self.y = self.x @ torch.tensor([3.0, -2.0]) + 1
        self.val_losses, self.validated = iter(val_losses or ()), []

    def micro_batches(self, step):
        return [[0, 1, 2, 3], [4, 5], [6]]

    def loss(self, module, items):
        return (module(self.x[items])[:, 0] - self.y[items]).square().sum(), len(items)

    def validate(self):
        self.validated.append(self.module.weight.clone())
        return {"loss": next(self.val_losses, 1.0)}

    def rate_factor(self, parameter):
        return 1.0


def schedule(**changes):
    usual = {"steps": 12, "learning_rate": 0.1, "warmup": 3, "floor": 0.1, "weight_decay": 0.2}
    return Schedule(**usual | {"betas": (0.9, 0.95), "eval_every": 4, "seed": 0} | changes)


def run(job, folder, **changes):
    return train(job, schedule(**changes), find_machine("cpu"), folder, {"seed": 0})


def test_the_loop_is_full_batch_adamw_with_clipping_and_the_schedule(tmp_path):
    job, plain = Line(), Line()
    history = run(job, tmp_path)
    groups = [{"params": [plain.module.weight], "weight_decay": 0.2}, {"params": [plain.module.bias]}]
    optimiser, losses = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0), []
    for step in range(12):
        factor = (step + 1) / 3 if step < 3 else 0.55 + 0.45 * math.cos(math.pi * (step - 3) / 9)
        for group in optimiser.param_groups:
            group["lr"] = 0.1 * factor
        optimiser.zero_grad()
        losses.append(torch.nn.functional.mse_loss(plain.module(plain.x)[:, 0], plain.y))
        losses[-1].backward()
        assert torch.nn.utils.clip_grad_norm_(plain.module.parameters(), 1.0) > 1
        optimiser.step()
    torch.testing.assert_close(job.module.state_dict(), plain.module.state_dict())
    assert history.losses == pytest.approx([loss.item() for loss in losses], rel=1e-5)
    assert history.tokens == 12 * 7


def test_early_stopping_ends_on_the_best_weights_also_across_a_resume(tmp_path, kill):
    job, options = Line([3.0, 1.0, 2.0]), {"eval_every": 1, "select": True, "patience": 2}
    kill(lambda: run(job, tmp_path, **options), 3)
    resumed = Line([1.0, 0.0])
    history = run(resumed, tmp_path, **options)
    assert (history.step, history.best["step"]) == (4, 2)
    assert torch.equal(resumed.module.weight, job.validated[1])


def test_a_loss_that_is_not_finite_stops_the_run_before_it_is_saved(tmp_path):
    job = Line()
    job.y[6] = math.nan
    with pytest.raises(InputError, match=r"diverged at step 1.*--learning-rate"):
        run(job, tmp_path)
    assert not list(tmp_path.iterdir())


def test_training_neither_takes_nor_fixes_the_precision_of_the_callers_accelerator(tmp_path, monkeypatch):
    for state in (AcceleratorState, PartialState):
        monkeypatch.setattr(state, "_shared_state", {})
    before = run(Line(), tmp_path / "before")
    assert Accelerator(mixed_precision="bf16", cpu=True).mixed_precision == "bf16"
    assert run(Line(), tmp_path / "after").losses == before.losses


def test_a_damaged_checkpoint_is_named(tmp_path):
    (tmp_path / CHECKPOINT).write_bytes((FORMAT_1 / CHECKPOINT).read_bytes()[:-5])
    with pytest.raises(InputError, match=r"checkpoint.safetensors is damaged"):
        run(Line(), tmp_path)


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    shutil.copy(FORMAT_1 / CHECKPOINT, tmp_path)
    assert read_checkpoint(tmp_path / CHECKPOINT).history.step == 4
    resumed, whole = Line(), Line()
    run(resumed, tmp_path)
    run(whole, tmp_path / "whole")
    assert len(resumed.validated) == 2
    torch.testing.assert_close(resumed.module.state_dict(), whole.module.state_dict())


def test_the_other_files_of_format_1_are_read():
    record = read_run(FORMAT_1)
    assert (record.settings, record.history.best, record.facts["planned_steps"]) == (
        {"seed": 0},
        {"step": 2, "loss": 0.5},
        2,
    )
    assert read_seen(str(FORMAT_1)) == Seen(frozenset({"a" * 32}), frozenset({"b" * 32}))
    assert read_shards(FORMAT_1 / "tokens").read(1, 4).tolist() == [1, 2, 1, 0]


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "training.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        read_run(tmp_path)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 400), st.integers(1, 40), st.integers(1, 20))
def test_an_epoch_shows_each_row_once_in_full_batches(count, batch_size, micro_batch):
    order = Order(np.arange(count), np.arange(count) % 17, batch_size, micro_batch, seed=0)
    steps = order.epoch(1)
    assert sorted(row for step in steps for batch in step for row in batch) == list(range(count))
    assert len(steps) == order.steps_per_epoch
    assert all(sum(map(len, step)) == batch_size for step in steps[:-1])
    assert all(0 < len(batch) <= micro_batch for step in steps for batch in step)


def test_batches_need_little_padding_and_differ_between_epochs():
    lengths = np.random.default_rng(0).integers(3, 40, 4000)
    order = Order(np.arange(4000), lengths, 32, 16, seed=0)
    padded = sum(len(batch) * lengths[batch].max() for step in order.epoch(0) for batch in step)
    assert padded < 1.03 * lengths.sum()
    assert order.epoch(0)[0] != order.epoch(1)[0]
