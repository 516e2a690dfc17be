import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from calibrant.core.encoded import Encoded
from calibrant.core.errors import InputError
from calibrant.decisions.ood import DETECTORS
from calibrant.decisions.ood.references import choose_references
from calibrant.decisions.ood.rule import Detector, fit_detector
from calibrant.decisions.targets import Targets
from calibrant.metrics import detection
from tests.decisions.worlds import TASKS, evidence_for, policy_for, sample, scored, seeded

TASK = TASKS["multiclass"]
TRAIN, VAL, TEST = sample(TASK, 400, 0), sample(TASK, 300, 1), sample(TASK, 500, 2)


def detector_for(train=TRAIN, val=VAL, task=TASK, **targets):
    return fit_detector(task, train, val, Targets(**targets), seed=0)


def survey(policy, train, val, test, ood):
    return policy.measure(evidence_for(TASK, val, train=train), test, {}, ood)


@pytest.fixture(scope="module")
def comparison():
    sets = {str(shift): scored(TASK, sample(TASK, 500, 3, shift=shift)) for shift in (0, 1, 10)}
    policy = policy_for(TASK, VAL, detector=detector_for())
    return survey(policy, TRAIN, VAL, scored(TASK, TEST), sets)


def test_with_no_shift_every_detector_is_at_chance(comparison):
    assert len(comparison["ood"]["0"]) == 5 + 3 * 9
    assert all(abs(found["auroc"] - 0.5) < 0.07 for found in comparison["ood"]["0"].values())
    json.dumps(comparison, allow_nan=False)


def test_a_shift_in_a_middle_layer_escapes_the_last_layer_but_not_aggregation(comparison):
    auroc = {
        shift: {name: r["auroc"] for name, r in found.items()} for shift, found in comparison["ood"].items()
    }
    assert abs(auroc["10"]["last-layer"] - 0.5) < 0.07
    aggregators = ("mean", "max", "mahalanobis", "lof", "cosine")
    for name in ("default", *(f"mahalanobis-{aggregator}" for aggregator in aggregators)):
        assert auroc["0"][name] < auroc["1"][name] < auroc["10"][name] and auroc["10"][name] > 0.99
    assert (
        min(auroc["10"][name] for name in ("mahalanobis-irw", "mahalanobis-isolation-forest", "irw-mean"))
        > 0.85
    )
    layers = comparison["ood_layers"]["1"]
    assert layers["best"]["layer"] == "2"
    assert layers["best"]["auroc"] == max(map(max, layers["auroc"].values()))
    assert layers["gap"] == layers["best"]["auroc"] - auroc["1"]["default"]
    assert comparison["ood"]["10"]["default"]["flagged"] == 1


@pytest.mark.parametrize("name", [name for name in DETECTORS if name != "none"])
def test_a_saved_detector_is_the_one_that_was_compared_whatever_the_batch(name, comparison):
    detector = detector_for(detector=name)
    scores = detector.score(TEST)
    found = detection(scores, detector.score(sample(TASK, 500, 3, shift=1)))
    assert found["auroc"] == pytest.approx(comparison["ood"]["1"][name]["auroc"], abs=1e-4)
    alone = torch.cat([detector.score(TEST.take(slice(row, row + 1))) for row in range(10)])
    assert torch.allclose(alone, scores[:10], atol=1e-4)
    assert detector.score(TEST.take(slice(0))).shape == (0,)


@pytest.mark.parametrize("name", ["default", "mahalanobis-mean", "irw-mean"])
def test_class_numbering_does_not_matter(name):
    def renumbered(rows):
        return replace(rows, logits=rows.logits.flip(1), targets=3 - rows.y)

    other = detector_for(renumbered(TRAIN), renumbered(VAL), detector=name).score(renumbered(TEST))
    assert torch.allclose(other, detector_for(detector=name).score(TEST), atol=1e-4)


@pytest.mark.parametrize("with_train", [True, False])
def test_fresh_rows_are_flagged_at_the_stated_rate(with_train):
    rates = []
    for seed in range(40):
        train, val = sample(TASK, 30, 100 + seed), sample(TASK, 49 if with_train else 98, 200 + seed)
        detector = detector_for(train if with_train else None, val, false_alarm=0.1)
        rates.append(detector.flags(detector.score(sample(TASK, 300, 300 + seed))).double().mean())
    assert np.mean(rates) == pytest.approx(0.1, abs=3 * np.std(rates) / 40**0.5)


@pytest.mark.parametrize("rows", [400, 3000])
def test_references_are_not_scored_against_themselves_or_their_copies(rows):
    distinct = sample(TASK, rows // 2, 5)
    copies = torch.arange(rows) // 2
    scores = detector_for(replace(distinct.take(copies), groups=copies), detector="last-layer").score(TEST)
    assert abs(scores.mean()) < 0.4 and 0.7 < scores.std() < 1.3


def test_without_train_no_group_both_teaches_the_score_and_sets_its_threshold():
    val = replace(VAL, groups=torch.arange(300) % 70)
    references = choose_references(TASK, None, val, seed=0)
    assert len(references.chosen) + len(references.spare) == 300
    assert not torch.isin(val.groups[references.chosen], val.groups[references.spare]).any()
    assert detector_for(None, val).rows == 35


@pytest.mark.parametrize(
    ("kind", "features", "reads"),
    [
        ("regression", True, ("features",)),
        ("multiclass", False, ("logits",)),
        ("multilabel", False, ("logits",)),
        ("binary", False, ("logits",)),
        ("regression", False, None),
    ],
)
def test_it_falls_back_on_features_then_logits(kind, features, reads):
    rows = sample(TASKS[kind], 100, 0)
    rows = Encoded(rows.logits, rows.features if features else None, targets=rows.y)
    detector = detector_for(None, rows, TASKS[kind])
    assert (detector and detector.reads) == reads
    assert detector is None or (detector.layers == () and detector.score(rows).isfinite().all())


def test_regression_has_no_softmax():
    with pytest.raises(InputError, match="no meaning"):
        Targets(detector="max-softmax").check(TASKS["regression"])


def test_too_few_rows():
    assert detector_for(detector="none") is None
    assert detector_for(None, VAL.take(slice(15))) is None
    with pytest.raises(InputError, match="20 val rows"):
        detector_for(None, VAL.take(slice(15)), detector="cosine-mean")
    for train, needed in ((TRAIN, 19), (None, 38)):
        detector = detector_for(train, VAL.take(slice(needed - 1)))
        assert detector.rows_needed == needed and not detector.flags(torch.tensor([1e30])).any()
        assert policy_for(TASK, VAL, detector=detector).warnings == (detector.statement,)
        assert detector_for(train, VAL.take(slice(needed))).certified


def test_constant_dead_and_wide_layers_give_finite_scores():
    def awkward(rows):
        wide = 1e3 * torch.randn(len(rows), 40, generator=seeded(len(rows))).repeat(1, 2)
        layers = {
            "constant": torch.ones(len(rows), 3),
            "dead": torch.zeros(len(rows), 3),
            "wide": wide.bfloat16(),
        }
        return replace(rows, layers=layers)

    train, val, test = (
        awkward(rows.take(slice(size))) for rows, size in ((TRAIN, 30), (VAL, 40), (TEST, 50))
    )
    policy = policy_for(TASK, val, detector=detector_for(train, val))
    assert policy.find(Detector).score(test).abs().max() < 100
    json.dumps(survey(policy, train, val, scored(TASK, test), {"v": scored(TASK, val)}), allow_nan=False)


def test_the_default_bank_is_bounded_in_rows_and_layers():
    rows = sample(TASK, 3000, 0)
    deep = replace(rows, layers={str(depth): rows.layers["1"] + depth for depth in range(13)})
    detector = detector_for(deep, deep.take(slice(50)))
    assert len(detector.layers) == 8 and {"0", "12"} <= set(detector.layers)
    assert all(len(scorer.nearest.bank) <= 2000 for scorer in detector.scoring.scorers.values())
    with pytest.raises(InputError, match="reads '0'"):
        detector.score(rows)


def test_mutual_information_is_compared_when_there_is_some():
    def uncertain(level):
        rows, prediction = scored(TASK, Encoded(TEST.logits[:30]))
        return rows, replace(prediction, epistemic=torch.full((30,), level))

    val = Encoded(VAL.logits, targets=VAL.y)
    found = survey(policy_for(TASK, val), None, val, uncertain(0.1), {"far": uncertain(0.2)})
    assert found["ood"]["far"]["mutual-information"]["auroc"] == 1
    assert "default" not in found["ood"]["far"] and found["ood_layers"]["far"]["gap"] is None
