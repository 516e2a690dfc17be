import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from peft import PeftModel

import calibrant
from calibrant import InputError
from calibrant.core.likelihood import likelihood_of
from calibrant.core.task import Task
from calibrant.data import Columns, read_rows, read_table
from calibrant.models.pooled import PooledClassifier
from calibrant.storage.runs import RunFolder
from calibrant.training import supervised
from tests.tiny_models import tiny_module
from tests.training.samples import logits_of, read_json, rows, weights_of

pytestmark = pytest.mark.usefixtures("no_figures")


def finetune(model, out, kind="multiclass", **options):
    usual = {"train": rows(64, 0, kind), "val": rows(24, 1, kind), "epochs": 1, "learning_rate": 3e-3}
    return calibrant.finetune(model, out=out, **usual | options)


def compare(model, **options):
    usual = {"val": rows(40, 2), "test": rows(12, 3), "methods": "temperature", "detector": "none"}
    return calibrant.compare(model, **usual | options)


@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("gpt2", "multiclass", {}),
        ("bert", "binary", {}),
        ("gpt2", "multilabel", {"head": "pooled", "freeze_embeddings": True}),
        ("bert", "regression", {}),
        ("distilbert", "regression", {"head": "pooled", "lora": True}),
        ("llama", "multiclass", {"lora": True}),
    ],
)
def test_it_learns_and_the_saved_model_is_the_one_that_was_validated(
    backbone, tmp_path, family, kind, options
):
    results = finetune(
        backbone(family), tmp_path, kind, epochs=12, batch_size=16, learning_rate=6e-3, **options
    ).results
    assert results["task"] == kind
    task, val = Task(kind, tuple(results["labels"])), rows(24, 1, kind)
    targets = torch.tensor(read_rows(read_table(val, "val"), task, Columns(), labels="required").targets)
    logits = logits_of(tmp_path, val.text)
    if kind == "regression":
        loss, guess = (logits - targets).square().mean() / rows(64, 0, kind).label.var(ddof=0), 1.0
    else:
        likelihood = likelihood_of(task)
        logits = logits[:, 1:] - logits[:, :1] if kind == "binary" else logits
        loss = likelihood.nll(likelihood.point(logits), targets).mean()
        guess = 1.0986 if kind == "multiclass" else 0.6931
    assert loss.item() == pytest.approx(results["runs"][0]["kept"]["loss"], rel=2e-3, abs=1e-5)
    assert loss < 0.7 * guess and not any("commonest" in warning for warning in results["warnings"])


@pytest.mark.parametrize("options", [{}, {"head": "pooled", "lora": True}])
def test_a_killed_run_resumes_to_the_same_weights(backbone, tmp_path, kill, options):
    state = torch.get_rng_state()
    whole = finetune(backbone(), tmp_path / "whole", epochs=3, **options)
    assert torch.equal(state, torch.get_rng_state())
    kill(lambda: finetune(backbone(), tmp_path / "cut", epochs=3, **options), 3)
    (tmp_path / "cut" / ".0123.partial").write_text("half a checkpoint")
    with pytest.raises(InputError, match="holds a run with epochs 3, not 4"):
        finetune(backbone(), tmp_path / "cut", epochs=4, **options)
    resumed = finetune(backbone(), tmp_path / "cut", epochs=3, **options)
    torch.testing.assert_close(weights_of(tmp_path / "cut"), weights_of(tmp_path / "whole"), rtol=0, atol=0)
    assert resumed.table.step.tolist() == [2, 4, 6]
    assert resumed.results["runs"][0]["curve"] == whole.results["runs"][0]["curve"]
    assert {path.name for path in (tmp_path / "cut").iterdir()} == {
        p.name for p in (tmp_path / "whole").iterdir()
    }


def test_a_stopped_run_is_no_model_yet_and_goes_on_with_a_smaller_micro_batch(
    backbone, tmp_path, kill, caplog
):
    kill(lambda: finetune(backbone(), tmp_path), 1)
    with pytest.raises(InputError, match="has not ended"):
        finetune(tmp_path, tmp_path / "next")
    with pytest.raises(InputError, match=r"learning rate 0.003, not unset"):
        finetune(backbone(), tmp_path, learning_rate=None)
    with caplog.at_level("INFO", "calibrant"):
        assert finetune(backbone(), tmp_path, micro_batch=8).results["runs"][0]["steps"] == 2
    assert "after step 1 of 2" in caplog.text


def test_a_finished_run_is_neither_repeated_nor_overwritten(backbone, tmp_path):
    first = finetune(backbone(), tmp_path)
    written = (tmp_path / "model.safetensors").stat().st_mtime_ns
    assert finetune(backbone(), tmp_path, seed=np.int64(0)).results["runs"] == first.results["runs"]
    with pytest.raises(InputError, match="holds a run with other training rows"):
        finetune(backbone(), tmp_path, train=rows(64, 9))
    with pytest.raises(InputError, match="holds a run with other starting weights"):
        finetune(backbone("gpt2"), tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_mtime_ns == written


def test_other_peoples_files_and_running_jobs_are_left_alone(backbone, tmp_path):
    with pytest.raises(InputError, match=r"config.json exists and is not calibrant's own"):
        finetune(backbone(), backbone())
    with (
        RunFolder(tmp_path, "finetune", []).held(),
        pytest.raises(InputError, match="Another run is writing"),
    ):
        finetune(backbone(), tmp_path)


def test_lora_changes_only_linear_layers_and_its_adapter_equals_the_merged_model(backbone, tmp_path):
    finetune(backbone(), tmp_path, lora=True)
    before, after = weights_of(backbone()), weights_of(tmp_path)
    changed = {
        name
        for file, name in before
        if "classifier" not in name and not before[file, name].equal(after[file, name])
    }
    assert changed and all(
        name.endswith(("dense.weight", "query.weight", "key.weight", "value.weight")) for name in changed
    )
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    adapted = PeftModel.from_pretrained(
        load(backbone(), num_labels=3, ignore_mismatched_sizes=True), tmp_path / "adapter"
    )
    with pytest.raises(InputError, match="holds an adapter alone"):
        finetune(tmp_path / "adapter", tmp_path / "again")
    ids = torch.tensor([[0, 7, 8, 9, 2]])
    torch.testing.assert_close(adapted(input_ids=ids).logits, load(tmp_path)(input_ids=ids).logits)


def test_the_pooled_head_is_the_studys_and_travels_with_a_predictor(backbone, tmp_path):
    finetune(backbone("gpt2"), tmp_path / "model", head="pooled")
    head = {name: tensor for (file, name), tensor in weights_of(tmp_path / "model").items() if "head" in file}
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")("zz aaaa", return_tensors="pt")
    pooled = transformers.AutoModel.from_pretrained(tmp_path / "model")(**ids)[0].mean(1)
    hidden = torch.nn.functional.leaky_relu(pooled @ head["hidden.weight"].T + head["hidden.bias"])
    expected = hidden @ head["output.weight"].T + head["output.bias"]
    torch.testing.assert_close(
        logits_of(tmp_path / "model", ["zz aaaa", "yy zz aaaa"])[:1], expected, atol=1e-4, rtol=0
    )
    result = compare(tmp_path / "model", methods="mc-dropout", select="mc-dropout")
    assert result.results["methods"]["mc-dropout"]["diagnostics"]["rate"] == pytest.approx(0.2)
    result.best.save(tmp_path / "saved", include_model=True)
    pd.testing.assert_frame_equal(
        calibrant.load(tmp_path / "saved").predict(["x"]), result.best.predict(["x"])
    )


def test_compare_finds_the_members_of_a_bootstrapped_ensemble(backbone, tmp_path, monkeypatch):
    drawn, epoch = [], supervised.Order.epoch
    monkeypatch.setattr(
        supervised.Order, "epoch", lambda self, n: drawn.append(self.rows.tolist()) or epoch(self, n)
    )
    finetune(backbone(), tmp_path, members=2, bootstrap=True)
    finetune(backbone(), tmp_path, members=3, bootstrap=True)
    assert len({tuple(sample) for sample in drawn}) == len(drawn) == 3
    assert all(len(set(sample)) < len(sample) == 64 for sample in drawn)
    assert compare(tmp_path).results["methods"]["deep-ensemble"]["passes"] == 3
    with pytest.raises(InputError, match="over 2 members"):
        finetune(backbone(), tmp_path, members=2, bootstrap=True)


def test_no_guarantee_rests_on_rows_that_finetune_used(backbone, tmp_path):
    train, val = rows(64, 0).assign(user="old"), rows(24, 1).assign(user="")
    finetune(backbone(), tmp_path / "first", train=train, val=val, group_column="user")
    finetune(tmp_path / "first", tmp_path / "second", train=rows(30, 5), val=rows(9, 6))
    with pytest.raises(InputError, match=r"every row of val.*--holdout"):
        compare(tmp_path / "second", val=val, set_coverage=0.8)
    relatives = rows(4, 7).assign(user="old")
    holdout = pd.concat([train[:5].assign(user=""), val[:3], relatives, rows(30, 4).assign(user="")])
    others = {"val": rows(40, 2).assign(user=""), "test": pd.concat([rows(12, 3), train[:2]]).assign(user="")}
    result = compare(tmp_path / "second", holdout=holdout, set_coverage=0.8, group_column="user", **others)
    assert result.results["splits"]["holdout"]["rows"] == 30
    assert any("Left out of holdout: 12" in warning for warning in result.warnings)
    assert any("Left out of test: 2 of its rows" in warning for warning in result.warnings)


def test_pairs_are_read_and_the_length_is_kept_with_the_model(backbone, tmp_path):
    train, val = (
        rows(n, n).rename(columns={"text": "premise"}).assign(hypothesis="it is so") for n in (20, 8)
    )
    result = finetune(
        backbone(), tmp_path, train=train, val=val, max_length=12, labels=["cow", "bee", "ant", "elk"]
    )
    assert "pair from 'hypothesis'" in result.results["notes"][0]
    assert any("'elk'" in warning for warning in result.warnings)
    assert any("commonest label" in warning for warning in result.warnings)
    assert any("Cut to 12 tokens: 28" in warning for warning in result.warnings)
    assert read_json(tmp_path / "tokenizer_config.json")["model_max_length"] == 12
    assert read_json(tmp_path / "config.json")["id2label"]["0"] == "cow"


def test_mixed_precision_trains_float32_weights(backbone, tmp_path):
    losses = [
        finetune(backbone(), tmp_path / p, precision=p).results["runs"][0]["kept"]["loss"]
        for p in ("bf16", "auto")
    ]
    assert losses[0] == pytest.approx(losses[1], abs=0.02) and losses[0] != losses[1]
    assert {tensor.dtype for tensor in weights_of(tmp_path / "bf16").values()} == {torch.float32}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs is 0"),
        ({"head": "pool"}, "Did you mean 'pooled'"),
        ({"members": 0}, "members is 0"),
        ({"learning_rate": 5}, "learning_rate is 5"),
        ({"precision": "fp16"}, "Unknown precision"),
        ({"val": pd.DataFrame({"text": ["x y"], "label": ["elk"]})}, "unknown label 'elk'"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(backbone, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        finetune(backbone(), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_one_long_text_does_not_pad_its_micro_batch():
    lengths = np.array([1000, 10, 12, 600, *[20] * 28])
    parts = supervised._without_waste(range(32), lengths)
    assert parts[0] == [0, 3] and sorted(row for part in parts for row in part) == list(range(32))
    assert len(parts) == 2 and supervised._without_waste([1, 2, 4], lengths) == [[1, 2, 4]]


def test_a_pooled_head_in_half_precision_averages_large_states():
    backbone = tiny_module("gpt2").transformer
    torch.nn.init.constant_(backbone.ln_f.bias, 1000)
    module, ids = PooledClassifier(backbone.half()).eval(), torch.arange(80)[None] % 50
    assert module(ids, torch.ones_like(ids)).logits.isfinite().all()
