import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import special, stats

from calibrant.core.encoded import Encoded
from calibrant.core.likelihood import Bernoulli
from calibrant.core.method import Problem
from calibrant.methods.crossfit import cross_fit
from calibrant.methods.qa.fitting import AnswerMethod
from calibrant.methods.qa.score import fixed_signals, head_signals
from calibrant.methods.qa.spread import logit_variance, mutual_information
from calibrant.methods.qa.steps import StepsByAnswer
from calibrant.methods.qa.variance import VarianceHead, fit_variance_head, noisy_log_prob
from calibrant.metrics import Scorer, aurc, risk_coverage
from calibrant.metrics.bootstrap import Bootstrap
from calibrant.metrics.precision import accepted_at
from calibrant.models.qa.evidence import CANDIDATES, Answer, Answered, Steps, condense, rivals
from calibrant.sources.answers import TASK


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def made(logits, states, layers=None):
    """An answer whose steps have these logits, (steps, choices), and states, (steps, size)."""
    candidates = rivals(logits, logits.argmax(1))
    log_probs = condense(logits, candidates)
    layers = torch.ones(1, 3, 4) if layers is None else layers
    return Answer(
        "a",
        float(log_probs[:, 0].mean()),
        candidates,
        Steps(log_probs[None], states[None]),
        {"x": 0.0},
        layers,
    )


def test_the_sampled_probability_matches_quadrature():
    gap, sigma, noise = 1.5, 2.0, normal(200_000, 2)
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    expected = weights @ special.expit(gap + math.sqrt(2) * sigma * nodes) / weights.sum()
    found = noisy_log_prob(torch.tensor([gap, 0.0]).double(), torch.tensor(sigma).double(), noise).exp()
    assert abs(found - expected) < 4 * 0.5 / math.sqrt(len(noise))


def test_no_noise_gives_cross_entropy():
    logits = normal(5, 4)
    expected = -torch.nn.functional.cross_entropy(logits, torch.zeros(5).long(), reduction="none")
    torch.testing.assert_close(noisy_log_prob(logits, torch.full((5,), 1e-9), normal(8, 4)), expected)


def test_the_head_finds_where_the_logits_are_noisy():
    """Averaging the draws' losses, and not their probabilities, would leave σ near 0 everywhere."""
    count = 500
    logits, states = 3 * normal(count, 1, 4), normal(count, 1, 3, seed=1)
    noisy = states[:, 0, 0] > 0
    truth = (logits[:, 0] + torch.where(noisy, 8.0, 0.1)[:, None] * normal(count, 4, seed=2)).argmax(1)
    head = fit_variance_head(list(map(made, logits, states)), truth == logits[:, 0].argmax(1), 0)
    sigma = head.sigma(states[:, 0])
    assert sigma[noisy].median() > max(1, 3 * sigma[~noisy].median())


def test_mutual_information_matches_scipy_and_its_bounds():
    log_probs = (3 * normal(6, 20, 5)).log_softmax(-1)
    probs = log_probs.exp().numpy()
    total = stats.entropy(probs.mean(0), axis=-1)
    found = mutual_information(log_probs).numpy()
    np.testing.assert_allclose(found, total - stats.entropy(probs, axis=-1).mean(0))
    assert ((found >= 0) & (found <= total)).all()


def test_logit_variance_ignores_an_offset_in_each_pass():
    logits = normal(6, 3, 2)
    expected = (logits[..., 0] - logits[..., 1]).var(0, correction=0)
    torch.testing.assert_close(logit_variance(logits + 50 * normal(6, 3, 1, seed=1)), expected)


def test_passes_that_agree_have_no_spread_and_give_back_the_model():
    answers = [made(normal(steps, 12, seed=steps), normal(steps, 3)) for steps in (1, 4, 2)]
    answers = [
        replace(
            answer,
            members=(answer.plain.log_probs[0],),
            dropout=Steps(answer.plain.log_probs.repeat(3, 1, 1), answer.plain.states.repeat(3, 1, 1)),
        )
        for answer in answers
    ]
    head = VarianceHead(normal(3), 0.0, normal(8, CANDIDATES + 1))
    signals = fixed_signals(answers) | head_signals(answers, head)
    for source in ("mc-dropout", "ensemble"):
        torch.testing.assert_close(signals[f"{source}/probability"], signals["map/probability"])
        for doubt in ("max-information", "max-variance"):
            assert (-signals[f"{source}/{doubt}"]).exp().max() < 2e-8
    for name in ("probability", "mean-variance", "max-variance"):
        torch.testing.assert_close(signals[f"composed/{name}"], signals[f"mean-variance/{name}"])


def test_steps_reduce_by_mean_and_by_maximum():
    doubts = StepsByAnswer(torch.tensor([0, 0, 1]), torch.tensor([2, 1])).doubts(
        "u", torch.tensor([1.0, 3.0, 5.0])
    )
    assert (-doubts["mean-u"]).exp().tolist() == pytest.approx([2, 5])
    assert (-doubts["max-u"]).exp().tolist() == pytest.approx([3, 5])


def test_the_combiner_reads_layer_states_and_never_a_folds_own_labels():
    count = 150
    layers = normal(count, 2, 3, 4, seed=3)
    answers = list(map(made, normal(count, 1, 4), normal(count, 1, 3, seed=1), layers))
    right, folds = layers[:, :, 0, 0].sum(1) > 0, torch.arange(count) % 3

    def out_of_fold(right):
        val = Encoded(
            torch.zeros(count, 1), targets=right[:, None].double(), inputs=Answered(answers, answers)
        )
        return cross_fit(AnswerMethod("combiner"), Problem(Bernoulli(), val, folds)).out_of_fold.mean[:, 0]

    found = out_of_fold(right)
    assert aurc(found, ~right) < 0.6 * aurc(fixed_signals(answers)["map/probability"], ~right)
    flipped = out_of_fold(right ^ (folds == 0))
    assert torch.equal(found[folds == 0], flipped[folds == 0])
    assert not torch.allclose(found[folds == 1], flipped[folds == 1])


def test_the_risks_of_five_answers():
    """Their mean is 59/300. The trapezoid rule counts the first and the last by half."""
    confidence, errors = -torch.arange(5.0), torch.tensor([0, 0, 1, 0, 1])
    assert risk_coverage(confidence, errors)["risk"] == pytest.approx([0, 0, 1 / 3, 1 / 4, 2 / 5])
    assert aurc(confidence, errors) == pytest.approx(59 / 300 - 2 / 5 / 10)


def test_coverage_at_an_accuracy():
    """Accuracy runs 1, 1, 2/3, 3/4, 3/5, so it is not monotone. Tied answers come or go together."""
    for scores, right, expected in (
        ([5, 4, 3, 2, 1], [1, 1, 0, 1, 0], 0.8),
        ([3, 3, 2, 1, 1], [1, 1, 0, 1, 0], 0.4),
        ([2, 1], [0, 1], 0),
    ):
        rows, scores, right = np.arange(len(right)), np.array(scores), np.array(right, dtype=float)
        found = accepted_at(Bootstrap(rows, 0, 20), scores, right, 0.75, np.ones_like(right))
        assert found.estimate()["value"] == expected


def test_ranking_metrics_ignore_a_rising_transform_and_favour_errors_last():
    scores = normal(60)
    right = scores + normal(60, seed=1) > 0
    scorer = Scorer(TASK, right[:, None].double(), groups=torch.arange(60) // 3)
    own, *others = (
        scorer.score(Bernoulli().point(z[:, None]))
        for z in (scores, scores.exp(), right * 10 + scores.sigmoid())
    )
    same, best = (one.estimates | {"aurc_change": scorer.aurc_change(one, own)} for one in others)
    assert same["aurc_change"] == {"value": 0, "low": 0, "high": 0}
    assert same["aurc"]["value"] == pytest.approx(aurc(scores, ~right))
    assert best["aurc_change"]["value"] == pytest.approx(best["aurc"]["value"] / same["aurc"]["value"] - 1)
    assert best["aurc_change"]["high"] < 0
    assert best["error_auroc"]["value"] == 1
