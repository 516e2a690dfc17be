"""The entities that a tagger finds."""

import pandas as pd
import pytest
import tokenizers
import torch
import transformers

from calibrant.data import Columns
from calibrant.models.text.tokenizer import Tokenizer
from calibrant.sources.base import Run
from calibrant.sources.entities import Entities
from calibrant.sources.entities.reading import TASK
from calibrant.sources.entities.tagger import Tagger
from calibrant.sources.entities.words import split_words
from tests.sources.entities import case


def encoded(model, texts, tags=case.TAGS, cache=False, **options):
    tagger = Tagger(model, tokenizer=case.tokenizer(), **options)
    source = Entities(task=TASK, models=(tagger,), tags=tags, depths=tagger.layers(None))
    opened = source.open(pd.DataFrame({"text": texts}), "input", "none", Columns())
    return source.encode(source.read(opened, "input", "none", Columns()), Run(cache=cache))


def found(rows):
    return [(one.row, one.start, one.end, one.kind) for one in rows.inputs.entities]


def test_its_entities_and_scores_are_the_pipelines():
    model, texts = case.tagger(), [*case.texts(40, 5), "ab ☃ cd", "", "  "]
    rows, piped = encoded(model, texts)[0], case.piped(model, texts)
    theirs = [(row, one) for row, entities in enumerate(piped) for one in entities]
    assert len(theirs) > 40 and any(" " in texts[row][one["start"] : one["end"]] for row, one in theirs)
    assert found(rows) == [(row, one["start"], one["end"], one["entity_group"]) for row, one in theirs]
    assert rows.logits[:, 0].sigmoid().tolist() == pytest.approx(
        [one["score"] for _, one in theirs], abs=1e-4
    )


def test_states_are_pooled_over_the_entitys_own_pieces():
    model = case.by_letter(case.TAGS)
    rows = encoded(model, ["xx bad xx"])[0]
    hidden = model(
        **case.tokenizer()("xx bad xx", return_tensors="pt"), output_hidden_states=True
    ).hidden_states
    torch.testing.assert_close(rows.layers["2"], hidden[2][:, 3:6].mean(1))


@pytest.mark.parametrize("max_length", [8, 9, 16, 96])
def test_a_long_text_is_read_to_its_end_and_no_window_cuts_an_entity(max_length):
    text = "xxxxxxxxxxxxx bob cox cy  z dd " * 12
    rows = encoded(case.by_letter(case.TAGS), [text], max_length=max_length)[0]
    assert [(one.name, one.kind) for one in rows.inputs.entities] == [
        ("bob cox cy", "PER"),
        ("dd", "LOC"),
    ] * 12


def test_a_word_is_read_where_it_has_context_on_both_sides():
    words = split_words(Tokenizer(case.tokenizer()), "a " * 101)
    windows = words.windows(22)
    assert sum(len(window.pieces) for window in windows) == 101
    assert all(w.pieces.min() > 4 and w.pieces.max() < 19 and len(w.ids) == 22 for w in windows[1:-1])


def test_tags_that_mark_the_end_of_an_entity_are_understood():
    tags = ("O", "B-PER", "I-PER", "E-PER", "S-PER")
    rows = encoded(case.by_letter(tags), ["b c d e e c"], tags)[0]
    assert [one.name for one in rows.inputs.entities] == ["b c d", "e", "e", "c"]


def test_a_special_token_in_a_text_is_text():
    assert split_words(Tokenizer(case.tokenizer()), "a [SEP] b").tokens.count(2) == 0


@pytest.mark.parametrize("splitter", ["ByteLevel", "Metaspace"])
def test_words_hold_no_space_or_comma_whatever_the_offsets_count(splitter):
    text, backend = "Ann  met Bob, in Köln 🙂", tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = getattr(tokenizers.pre_tokenizers, splitter)()
    backend.train_from_iterator(
        [text.replace(",", " ,")], tokenizers.trainers.BpeTrainer(vocab_size=28, show_progress=False)
    )
    words = split_words(Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=backend)), text)
    assert [text[start:end] for start, end in words.spans] == ["Ann", "met", "Bob", ",", "in", "Köln", "🙂"]


def test_a_second_pass_comes_from_the_cache():
    (first, cost), (second, again) = (encoded(case.tagger(), case.texts(5, 9), cache=True) for _ in range(2))
    assert (cost.computed, again.computed) == (5, 0)
    torch.testing.assert_close([first.features, dict(first.layers)], [second.features, dict(second.layers)])
