"""A row gets what the model's own code gives it alone, in the families where a batch would change that."""

import copy

import pytest
import torch

from calibrant.core.errors import InputError
from calibrant.core.memory import is_out_of_memory
from calibrant.models import TextInputs, open_model
from tests.models.support import TEXTS, Wired, close, noise, rows, seeded
from tests.tiny_models import END, PAD, SPECIAL, VOCABULARY, tiny_module, tiny_tokenizer

SEP = SPECIAL.index("[SEP]")
_ENDS = {"eos_token_id": SEP, "decoder_start_token_id": PAD}
_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 100.0}
SETTINGS = {
    "longformer": {"attention_window": 8, "max_position_embeddings": 100},
    "big_bird": {"block_size": 4, "num_random_blocks": 1},
    "llama": {"rope_parameters": _ROPE | {"original_max_position_embeddings": 28, "factor": 96 / 28}},
    "bart": _ENDS
    | {"init_std": 0.3, "decoder_layers": 1, "decoder_attention_heads": 2, "bos_token_id": 0}
    | {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
    "t5": _ENDS | {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 1},
}


def family_module(family):
    return tiny_module(family, **SETTINGS[family])


def alone(module, ids):
    """From a copy, since BigBird changes itself."""
    with torch.no_grad():
        return copy.deepcopy(module)(input_ids=torch.tensor([ids]), output_hidden_states=True)


@pytest.mark.parametrize("family", ["longformer", "big_bird", "llama"])
def test_a_row_does_not_depend_on_the_length_of_its_batch(family):
    module, tokenizer = family_module(family), tiny_tokenizer(family)
    texts = [("the quick brown fox " * 3)[:size] for size in (3, 23, 25, 26, 27, 29, 31, 35, 40, 45)]
    encoded = open_model(module, tokenizer=tokenizer).encode(TextInputs(texts)).encoded
    for row, ids in enumerate(tokenizer(texts).input_ids):
        own = alone(module, ids)
        close(encoded.logits[row], own.logits[0], 1e-4)
        close(encoded.layers["1"][row], own.hidden_states[1][0, : len(ids)].mean(0), 1e-4)


@pytest.mark.parametrize("family", ["bart", "t5"])
def test_rows_may_hold_any_number_of_end_tokens(family):
    module, ids = family_module(family), [[0, 7, SEP, 8, SEP], [0, 7, 9, 8, SEP], [0, SEP, SEP, 8, SEP]]
    model = open_model(module, tokenizer=tiny_tokenizer())
    expected = torch.cat([alone(module, row).logits for row in ids])
    close(model.encode(rows(torch.tensor(ids))).encoded.logits, expected)
    spelled = [0, *map(VOCABULARY.index, "a[sep]"), SEP]
    close(model.encode(TextInputs(["a[SEP]", "bbbbbb"])).encoded.logits[:1], alone(module, spelled).logits)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("tokenizer", [None, tiny_tokenizer()])
def test_ids_without_a_mask_lose_their_padding(side, tokenizer):
    ids = tiny_tokenizer()(TEXTS.texts, padding=True, padding_side=side, return_tensors="pt").input_ids
    expected = open_model(tiny_module(), tokenizer=tiny_tokenizer()).encode(TEXTS).encoded
    found = open_model(tiny_module(), tokenizer=tokenizer).encode(rows(ids)).encoded
    close((found.logits, dict(found.layers)), (expected.logits, dict(expected.layers)))


def test_an_end_token_that_may_be_padding_needs_a_mask():
    def logits(ids, **settings):
        model = open_model(tiny_module("gpt2", **settings), tokenizer=tiny_tokenizer("gpt2"))
        return model.encode(rows(torch.tensor(ids))).encoded.logits

    for ids in ([[7, 8, 9], [7, END, END]], [[7, 8, 9], [END, 7, 8]]):
        with pytest.raises(InputError, match=r"Row 2 .* Give the attention_mask"):
            logits(ids)
    close(logits([[END, 7, END], [END, 8, END]])[:1], alone(tiny_module("gpt2"), [END, 7, END]).logits)
    close(logits([[7, 8, 9], [7, END, END]], pad_token_id=END)[1:], logits([[7]]))


def test_each_allocators_failure_is_recognised():
    attempts = (bytearray, lambda size: torch.empty(size, dtype=torch.uint8), torch.zeros(1).numpy().repeat)
    for allocate in attempts:
        with pytest.raises((MemoryError, RuntimeError)) as raised:
            allocate(2**58)
        assert is_out_of_memory(raised.value)
    assert is_out_of_memory(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"))
    assert not is_out_of_memory(RuntimeError("shapes cannot be multiplied"))


def test_a_batch_that_runs_out_of_memory_is_run_in_parts():
    most = [5]

    def forward(self, x):
        torch.empty(2**58 if len(x) > most[0] else 0, dtype=torch.uint8)
        return self.head(x)

    module, x = Wired(forward, head=seeded(lambda: torch.nn.Linear(4, 3))), noise(37, 4)
    model = open_model(module)
    close(model.encode(rows(x)).encoded.logits, module.head(x).detach())
    most[0] = 0
    with pytest.raises(RuntimeError) as raised:
        model.encode(rows(x), cache=False)
    assert is_out_of_memory(raised.value)
