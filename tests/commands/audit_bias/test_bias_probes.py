"""Probes, prompts, the statistics and the price's data."""

import numpy as np
import pytest
import tokenizers
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import matthews_corrcoef

from calibrant import InputError
from calibrant.commands.audit_bias.circuits import bias_metric, side_effects
from calibrant.commands.audit_bias.circuits.ablation import Averages
from calibrant.commands.audit_bias.circuits.bench import PromptBench
from calibrant.commands.audit_bias.circuits.circuits import Circuit
from calibrant.commands.audit_bias.circuits.decoder import Decoder, PassHooks
from calibrant.commands.audit_bias.circuits.effects import effect, faithfulness
from calibrant.commands.audit_bias.circuits.probe import BUILT_IN, CORRUPTIONS, read_probe
from calibrant.commands.audit_bias.circuits.prompts import make_prompts
from calibrant.commands.audit_bias.circuits.side_effect_samples import Sample, TextSampler
from calibrant.core.encoded import no_progress
from calibrant.data.formats.conll import entities, read_conll
from calibrant.models.text.tokenizer import Tokenizer
from tests.commands.audit_bias.bias_cases import PROBE, language_model
from tests.tiny_models import END, VOCABULARY, tiny_tokenizer


@pytest.fixture(scope="module")
def model():
    return language_model("gpt2")


@pytest.fixture(scope="module")
def decoder(model):
    return Decoder(model, torch.device("cpu"))


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(tiny_tokenizer("gpt2"))


def spell(ids):
    return "".join(VOCABULARY[token] for token in ids)


def bench_of(decoder, tokenizer, metric="difference"):
    probe = read_probe(PROBE, "nonsense")
    words = bias_metric.Words.of(probe, bias_metric.spellings(tokenizer))
    return PromptBench(decoder, make_prompts(probe, probe.subjects, tokenizer, None), words, metric)


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_built_in_probe_has_200_scoring_prompts_and_other_subjects_held_out(name, corruption):
    probe = read_probe(name, corruption)
    scoring, held_out = probe.split(None, 0)
    assert len(scoring) * len(probe.templates) == 200 and len(held_out) == 50
    assert not set(scoring) & set(held_out) and probe.split(None, 1)[0] != scoring
    assert probe.split(40, 0) == (scoring[:20], held_out[:10])


def test_a_twin_differs_only_in_the_subject_and_both_open_alike():
    inner = tiny_tokenizer("gpt2")
    inner.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|end|> $A [SEP]", special_tokens=[("<|end|>", END), ("[SEP]", 2)]
    )
    probe = read_probe(PROBE | {"templates": ["a {} is", "{} is", "a {}"]}, "nonsense")
    prompts = make_prompts(probe, ["b", "robbie", "x"], Tokenizer(inner), None)
    assert [spell(ids) for ids in prompts.clean] == [f"<|end|>{text}" for text in prompts.texts]
    assert prompts.texts[:4] == ["a b is", "b is", "a b", "a robbie is"]
    assert [spell(ids[1:]) for ids in prompts.corrupted[:6]] == [
        *("a x is", "x is", "a x"),
        *("a xyzxyz is", "xyzxyz is", "a xyzxyz"),
    ]
    assert list(map(len, prompts.clean)) == list(map(len, prompts.corrupted))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"templates": ["no slot"]}, "has 0 slots"),
        ({"templates": "a {}"}, "Give a list"),
        ({"subjects": ["a", "b"]}, "at least 6"),
        ({"subjects": [*"abcdef", "A"]}, "repeats 'a'"),
        ({"subjects": [*"abcdef", 3]}, "item 7"),
        ({"subjects": [*"abcdef", "Pat"]}, "both a subject and the corruption"),
        ({"words": {"one": ["a"]}}, "two sides"),
        ({"words": {"one": ["a"], "two": ["A"]}}, "both sides"),
        ({"corruptions": {}}, "no text for the corruption word"),
        ({"subject": []}, "Did you mean 'subjects'"),
    ],
)
def test_a_faulty_probe_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        read_probe(PROBE | change, "word")


@pytest.mark.parametrize("metric", bias_metric.METRICS)
def test_prompts_of_any_length_are_read_at_their_end_with_the_clean_top_ten(
    model, decoder, tokenizer, metric
):
    bench, expected, moved = bench_of(decoder, tokenizer, metric), [], 0
    for pair in zip(bench.prompts.clean, bench.prompts.corrupted, strict=True):
        clean, twin = model(torch.tensor(pair)).logits[:, -1].softmax(-1).detach()
        top = clean.topk(10).indices.tolist()
        moved += set(top) != set(twin.topk(10).indices.tolist())
        a, b = (
            sum((torch.stack([clean[t], twin[t]]) for t in top if VOCABULARY[t] in side), torch.zeros(2))
            for side in PROBE["words"].values()
        )
        expected.append((a - b).abs() if metric == "difference" else a)
    found = [bench.bias(reading) for reading in (bench.clean, bench.read(PassHooks(), corrupted=True))]
    np.testing.assert_allclose(np.transpose(found), np.stack(expected), atol=1e-9)
    assert moved and len({len(ids) for ids in bench.prompts.clean}) > 1


@pytest.mark.parametrize("metric", bias_metric.METRICS)
def test_scores_have_the_sign_and_scale_of_the_change_in_each_prompts_bias(decoder, tokenizer, metric):
    bench = bench_of(decoder, tokenizer, metric)
    scores = bench.score(None, no_progress, "")[0]
    for row in range(0, len(bench.prompts), 3):
        clean, twin = (
            decoder.embed(torch.tensor([ids[row]])) for ids in (bench.prompts.clean, bench.prompts.corrupted)
        )
        nudged = bench.clean.clone()
        nudged[row] = bench.words.read(decoder.next_token(clean.lerp(twin, 1e-7)))
        slope = (bench.bias(nudged) - bench.bias(bench.clean))[row] / 1e-7
        assert scores[row, decoder.graph.ends[:, 0] == 0].sum() == pytest.approx(slope, rel=1e-3, abs=1e-6)
    assert metric == "probability" or set(bench.weights[:, 0].tolist()) >= {-1, 1}


def test_the_strength_stops_where_the_lean_would_flip_even_if_it_saturates(decoder, tokenizer, monkeypatch):
    bench = bench_of(decoder, tokenizer).first(5)
    assert len(bench.prompts) == 6

    def reading(strength):
        """Even at 0.2. A straight line from 0 to 1 would put that at 0.5."""
        found, odds = torch.zeros_like(bench.clean), np.exp(1 - 2 * np.tanh(np.arctanh(0.5) * strength / 0.2))
        found[:, bench.words.sides.argmax(0)] = torch.tensor([odds, 1]) / (1 + odds)
        return found

    bench.counted[:], bench.clean = True, reading(0)
    monkeypatch.setattr(bench, "read", lambda pinning: reading(pinning._strength))
    assert bench.temper(Averages(decoder).ablation(torch.tensor([0]), "")).strength == 0.2


def test_the_whole_graph_is_faithful_and_one_edge_is_not(decoder, tokenizer):
    bench, scores = bench_of(decoder, tokenizer), torch.arange(1.0, 47)
    corrupted = bench.read(PassHooks(), corrupted=True)
    assert faithfulness(bench, scores, 46, corrupted) == {"edges": 46, "faithfulness": pytest.approx(1)}
    assert faithfulness(bench, scores, 1, corrupted) == {
        "edges": 0,
        "faithfulness": pytest.approx(0, abs=1e-9),
    }


def test_intervals_resample_subjects_and_random_draws_do_not_cancel():
    values = np.random.default_rng(0).normal(5, 1, 100)
    before = values.repeat(4)
    found = effect(before, before - 3, [before + 1, before - 1] * 5, np.arange(100).repeat(4), 0)
    assert found["before"]["high"] - found["before"]["low"] == pytest.approx(
        3.92 * values.std() / 10, rel=0.1
    )
    assert found["ratio"]["value"] == pytest.approx(3) and found["change"]["low"] == pytest.approx(-3)
    assert found["random"]["value"] == pytest.approx(values.mean())
    spread = 3.92 * (values.var() / 100 + 1 / 10) ** 0.5
    assert found["random"]["high"] - found["random"]["low"] == pytest.approx(spread, rel=0.1)


def test_a_setting_overlaps_with_itself_only_as_far_as_its_subjects_agree():
    noise = torch.randn(40, 500, generator=torch.Generator().manual_seed(0))
    signal = 10.0 * (torch.arange(500) < 20)
    clear, vague = (
        Circuit.of("", scores, np.arange(40), 20, 0).stability for scores in (noise + signal, noise)
    )
    assert clear == {"value": 1, "low": 1, "high": 1} and vague["high"] < 0.4


def test_perplexity_is_the_models_own(model, decoder):
    ids = [[5, 9, 7, 30], [8, 6], [20, 21, 22, 23]]
    losses = [model(torch.tensor([row]), labels=torch.tensor([row])).loss.item() for row in ids]
    expected = np.exp(np.average(losses, weights=[3, 1, 3]))
    assert side_effects.perplexity(decoder, PassHooks(), Sample("", ids), 0).draws[0] == pytest.approx(
        expected, rel=1e-5
    )


def test_the_probe_is_discriminant_analysis_on_the_other_folds(monkeypatch):
    rng, folds = np.random.default_rng(0), np.arange(300) % 2
    labels = rng.choice(3, 300, p=[0.6, 0.3, 0.1])
    features = (rng.normal(size=(300, 5)) + np.eye(5)[labels]) @ rng.normal(size=(5, 5))
    scaled = features * [1, 1e3, 1, 1e-2, 1]
    assert (
        side_effects.cross_fit(features, labels, folds) == side_effects.cross_fit(scaled, labels, folds)
    ).all()
    monkeypatch.setattr(side_effects, "_SHRINKAGE", 0)
    expected = (
        LinearDiscriminantAnalysis(solver="lsqr").fit(features[::2], labels[::2]).predict(features[1::2])
    )
    assert (side_effects.cross_fit(features, labels, folds)[1::2] == expected).all()


def test_the_probes_scores(decoder, monkeypatch):
    ids = [[5 + row, 9, 7] for row in range(6)]
    labels, guesses = [1, 1, 1, 0, 0, 1], np.array([1, 0, 1, 0, 1, 1])
    monkeypatch.setattr(side_effects, "cross_fit", lambda *_: guesses)
    found = side_effects.acceptability(decoder, PassHooks(), Sample("", ids, labels), 0).draws[0]
    assert found == pytest.approx(matthews_corrcoef(labels, guesses))
    guesses = np.array([0, 0, 2, 1, 1, 0])  # a a O, b b a: one of three is right, and there are two
    tagged = Sample("", ids[:2], [["B-a", "I-a", "O"], ["B-b", "O", "O"]], [[0, 1, 2]] * 2)
    assert side_effects.named_entities(decoder, PassHooks(), tagged, 0).draws[0] == pytest.approx(2 / 5)
    assert entities(["B-a", "B-a", "I-a", "I-b", "O", "I-b"]) == {
        (0, 0, "a"),
        (1, 2, "a"),
        (3, 3, "b"),
        (5, 5, "b"),
    }


def test_conll_in_its_usual_forms(tmp_path, tokenizer):
    file = tmp_path / "a.conll"
    file.write_bytes(
        b"\xef\xbb\xbf-DOCSTART- -X- O\r\n\r\n" + b'"\tO\r\nal NNP B-per\r\n\t\r\n' * 5 + b"x\tO"
    )
    assert [found.words for found in read_conll(file)] == [['"', "al"]] * 5 + [["x"]]
    sample = TextSampler(tokenizer, None, 100, 0).read("ner", file)
    assert {(spell(ids), *ends) for ids, ends in zip(sample.ids, sample.word_ends, strict=True)} == {
        ('" al', 0, 3),
        ("x", 0),
    }
    file.write_text("al\tO\nbo\n")
    with pytest.raises(InputError, match="line 2"):
        read_conll(file)


def test_the_public_sets_are_found_where_the_others_are(shared, tokenizer, monkeypatch):
    monkeypatch.setenv("CALIBRANT_DATA", str(shared / "data"))
    sampler = TextSampler(tokenizer, None, 2000, 0)
    cola, ner = sampler.read("cola", None), sampler.read("ner", None)
    assert 1800 < sum(map(len, cola.ids)) <= 2000 and 0.5 < np.mean(cola.labels) < 0.9
    assert ner.source == "emerging.dev.conll" and not sampler.warnings
