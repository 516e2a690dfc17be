"""The cut pass, against the model's own uncut one."""

import pytest
import torch

from calibrant.core.errors import NotApplicable
from calibrant.core.exits import Gate
from calibrant.models import TextInputs, open_model, tensor_rows
from calibrant.models.internals import staged
from tests.exits.letters import letters
from tests.tiny_models import tiny_module, tiny_tokenizer

TEXTS = TextInputs(letters(24, 0).text.tolist())
DECODER = {"num_key_value_heads": 1, "head_dim": 8}
FAMILIES = {
    "bert": {},
    "distilbert": {},
    "albert": {"embedding_size": 8},
    "deberta-v2": {"conv_kernel_size": 3, "pooler_hidden_size": 16},
    "modernbert": {
        "local_attention": 4,
        "cls_token_id": 0,
        "sep_token_id": 2,
        "bos_token_id": 0,
        "eos_token_id": 2,
    },
    "mpnet": {},
    "gpt2": {},
    "llama": {},
    "gemma2": DECODER | {"sliding_window": 3},
}


class InTurn(Gate):
    """Row n leaves after n % 4 blocks, or never."""

    layers = ("embeddings", "1", "2")

    def leaves(self, layer, rows, states):
        return rows % 4 == self.layers.index(layer)


def opened(family, **settings):
    module = tiny_module(family, num_hidden_layers=3, **FAMILIES.get(family, {}) | settings)
    return open_model(module, tokenizer=tiny_tokenizer(family))


def assert_cut_as_uncut(model):
    whole, cut = (model.encode(TEXTS, cache=False, watcher=gate).encoded for gate in (None, InTurn()))
    turn = torch.arange(len(TEXTS)) % 4
    pairs = [(cut.layers[name], whole.layers[name], depth) for depth, name in enumerate(whole.layers)]
    for mine, own, depth in (*pairs, (cut.logits, whole.logits, 3), (cut.features, whole.features, 3)):
        torch.testing.assert_close(mine[turn >= depth], own[turn >= depth], atol=1e-4, rtol=1e-4)
        assert mine[turn < depth].isnan().all()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_row_gets_what_the_uncut_pass_gives_up_to_its_exit(family):
    assert_cut_as_uncut(opened(family))


@pytest.mark.parametrize("family", ["bert", "albert", "llama"])
@pytest.mark.parametrize("turn", range(4))
def test_a_lone_row_leaves_within_one_pass(family, turn):
    class Alone(InTurn):
        def leaves(self, layer, rows, states):
            return super().leaves(layer, rows + turn, states)

    model, passes = opened(family), []
    among = model.encode(TEXTS, cache=False, watcher=InTurn()).encoded.take(slice(turn, turn + 1))
    model._network.module.register_forward_pre_hook(lambda *_: passes.append(1))
    alone = model.encode(TEXTS.take([turn]), cache=False, watcher=Alone()).encoded
    mine, own = ({"logits": one.logits, **one.layers} for one in (alone, among))
    torch.testing.assert_close(mine, own, atol=1e-4, rtol=1e-4, equal_nan=True)
    assert len(passes) == 1


def test_the_blocks_above_an_exit_do_not_run_and_the_batches_are_refilled():
    model, seen = opened("llama"), []
    model.inspect(TEXTS)
    model._network.budget = 12 * 8
    for number, block in enumerate(model._network.module.model.layers):
        block.mlp.register_forward_hook(lambda _, __, output, n=number: seen.append((n, len(output))))
    model.encode(TextInputs(["abcdefgh"] * 48), cache=False, watcher=InTurn())
    assert seen == [(0, 12)] * 3 + [(1, 12)] * 2 + [(2, 12)]


def test_little_memory_changes_nothing(monkeypatch):
    def refuse(_, args):
        if len(args[0]) > 3:
            raise MemoryError

    model = opened("llama")
    model.inspect(TEXTS)
    model._network.budget = 60
    monkeypatch.setattr(staged, "_VALUES_KEPT", 2 * 60 * 16)
    model._network.module.model.layers[1].mlp.register_forward_pre_hook(refuse)
    assert_cut_as_uncut(model)


def test_threads_change_nothing():
    model, threads = opened("bert"), torch.get_num_threads()
    model._network.budget = 16
    torch.set_num_threads(2)
    try:
        assert_cut_as_uncut(model)
    finally:
        torch.set_num_threads(threads)


def test_a_plain_module_cannot_be_cut():
    model = open_model(torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.ReLU(), torch.nn.Linear(4, 3)))
    model.inspect(tensor_rows(torch.randn(5, 2), "val", labelled=None)[0])
    with pytest.raises(NotApplicable, match="not a Transformers encoder or decoder"):
        model.cuts()
