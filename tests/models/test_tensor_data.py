import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

from calibrant.core.errors import InputError
from calibrant.models import TextInputs, is_tensor_data, open_model, tensor_rows
from calibrant.models.inputs import TensorInputs
from calibrant.models.running.batching import TokenRows
from tests.models.support import TEXTS, close, noise, rows
from tests.tiny_models import tiny_tokenizer

X, Y = noise(7, 3), torch.arange(7)
DATASET = data.TensorDataset(X, Y)


class Stream(data.IterableDataset):
    def __iter__(self):
        return (
            {"x": x.tolist(), "label": int(y), "file": "a.png"} for x, y in zip(X.double(), Y, strict=True)
        )


@pytest.mark.parametrize(
    "given_data",
    [
        (X, Y),
        (X.numpy(), Y.tolist()),
        {"x": X, "labels": Y},
        {"x": X, "label": Y.bfloat16()},
        ({"x": X}, pd.Series(range(7))),
        DATASET,
        data.Subset(DATASET, range(7)),
        Stream(),
        data.DataLoader(Stream(), batch_size=3, drop_last=True),
        data.DataLoader(DATASET, batch_size=3, shuffle=True, drop_last=True),
        data.DataLoader(DATASET, batch_size=3, drop_last=True, collate_fn=lambda b: data.default_collate(b)),
        data.DataLoader(DATASET, sampler=data.WeightedRandomSampler([1.0] * 7, 3)),
        data.DataLoader(DATASET, batch_sampler=data.BatchSampler(data.RandomSampler(DATASET), 3, True)),
        data.DataLoader(DATASET, batch_sampler=[[6, 2], [0, 1, 5], [4, 3]]),
        data.DataLoader([(X[:4], Y[:4]), (X[4:], Y[4:])], batch_size=None, shuffle=True),
    ],
)
def test_every_form_gives_every_row_in_order(given_data):
    state = torch.get_rng_state()
    inputs, labels = tensor_rows(given_data, "val", labelled=True)
    (column,) = inputs.columns.values()
    assert is_tensor_data(given_data)
    assert torch.equal(column.float(), X) and labels.tolist() == Y.tolist()
    assert torch.equal(state, torch.get_rng_state())


def test_a_sampler_still_chooses_the_rows():
    loader = data.DataLoader(DATASET, batch_size=2, sampler=data.SubsetRandomSampler([5, 1, 3]))
    assert tensor_rows(loader, "val", labelled=True)[1].tolist() == [1, 3, 5]


def test_labels_are_optional_or_ignored():
    assert tensor_rows(X, "ood", labelled=None)[1] is None
    inputs, labels = tensor_rows(DATASET, "ood", labelled=False)
    assert labels is None and inputs.ids() == rows(X).ids()
    assert tensor_rows((X[:2], ["cat", "dog"]), "val", labelled=None)[1].tolist() == ["cat", "dog"]


def test_several_positional_inputs():
    module = torch.nn.Bilinear(3, 2, 2)
    close(open_model(module).encode(rows((X, X[:, :2], Y))).encoded.logits, module(X, X[:, :2]))


@pytest.mark.parametrize("side", ["left", "right"])
def test_batches_padded_to_different_lengths(folder_of, side):
    tokenizer = tiny_tokenizer()

    def collate(texts):
        return tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")

    inputs = rows(data.DataLoader(TEXTS.texts, batch_size=2, shuffle=True, collate_fn=collate))
    model = open_model(folder_of("bert"))
    close(model.encode(inputs).encoded.logits, model.encode(TEXTS).encoded.logits)
    assert inputs.ids() == rows(collate(TEXTS.texts)).ids()


@pytest.mark.parametrize(
    "other",
    [
        "val.csv",
        ["a"],
        ("a", "b"),
        np.array(["a"]),
        {"text": ["a"], "label": Y},
        pd.DataFrame(X),
        {},
        (),
        None,
    ],
)
def test_tables_and_texts_are_not_tensor_data(other):
    assert not is_tensor_data(other)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (X, "val has no labels"),
        ((X, Y[:5]), r"\(7, 3\).*\(5,\)"),
        ((X[:0], Y[:0]), "no rows"),
        (data.Subset(DATASET, []), "no rows"),
        (torch.tensor(1.0), "first axis"),
        ((X[:2], [[0], [0, 1]]), "differ in shape"),
        (data.DataLoader([{"x": X[0], "label": 0}, {"x": X[1]}]), "same fields"),
        (data.DataLoader([("text", 0)]), "not an array of numbers"),
        ({1, 2}, "is a set"),
    ],
)
def test_bad_data_gets_one_message(bad, message):
    with pytest.raises(InputError, match=message):
        tensor_rows(bad, "val", labelled=True)


def test_ids_follow_content():
    first, second, third = rows(X[[0, 1, 0]]).ids()
    assert first == third != second
    assert len(set(TextInputs(["ab", "a", "ab"], ["c", "bc", "c"]).ids())) == 2
    with pytest.raises(InputError, match="Row 2 is None"):
        TextInputs(["a", None])


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(1, 40), max_size=30), st.integers(1, 100), st.booleans())
def test_a_plan_holds_each_row_once_within_the_budget(lengths, budget, pad):
    tokens = TokenRows({"input_ids": [[row] * length for row, length in enumerate(lengths)]}, -1, pad)
    plan = list(tokens.plan(budget))
    assert sorted(row for chosen in plan for row in chosen) == list(range(len(lengths)))
    for chosen in plan:
        batch = tokens.batch(chosen)
        assert len(chosen) == 1 or batch.mask.numel() <= budget
        assert batch.mask.sum(1).tolist() == [lengths[row] for row in chosen]
        assert torch.equal(
            batch.tensors["input_ids"], torch.where(batch.mask == 1, torch.tensor(chosen)[:, None], -1)
        )
        assert pad or batch.mask.all()


@pytest.mark.parametrize(
    "column", [torch.arange(24.0).view(4, 6).T, torch.arange(5), torch.ones(3, 2, 2).bfloat16()]
)
def test_rows_have_the_same_ids_in_one_tensor_as_in_a_list(column):
    assert TensorInputs({"0": column}).ids() == TensorInputs({"0": list(column)}).ids()
