"""The predictive, the fit of its scale, and the methods as users meet them."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import calibrant
from calibrant.core.encoded import Encoded
from calibrant.core.method import Fit, SharedWork, without
from calibrant.methods.blocks.propagation import Propagation
from calibrant.methods.blocks.single_pass import propagated, tune_scales
from calibrant.methods.crossfit import cross_fit
from tests.methods.blocks.support import mlp, problem_for
from tests.methods.problems import LIKELIHOODS, draw_targets, normal, problem_of, scores_problem, seeded
from tests.tiny_models import tiny_module, tiny_tokenizer

METHODS = [calibrant.SinglePass(), calibrant.LaplaceBlocks(draws=4)]


def link(kind, mean, variance, draws=None, scale=1.0):
    predictor = propagated(scores_problem(kind, width=mean.shape[1]), (), False, draws)
    return predictor.rescaled(scale, 1.0).finish(torch.stack([mean, variance]))


def test_no_variance_is_the_softmax_and_equal_variances_are_a_temperature():
    mean = 3 * normal(seeded(), 9, 4)
    torch.testing.assert_close(link("categorical", mean, torch.zeros_like(mean)).mean, mean.softmax(1))
    found = link("categorical", mean, torch.full_like(mean, 6.0), scale=0.5).mean
    torch.testing.assert_close(found, (mean / math.sqrt(1 + math.pi * 3 / 8)).softmax(1))


def test_a_shift_of_all_logits_changes_nothing():
    mean, variance = 3 * normal(seeded(), 9, 4), normal(seeded(1), 9, 4).exp()
    torch.testing.assert_close(
        link("categorical", mean + 7, variance).mean, link("categorical", mean, variance).mean
    )


@pytest.mark.parametrize("draws", [None, 4000])
def test_one_logit_is_close_to_quadrature(draws):
    mean, variance = (
        torch.cartesian_prod(torch.linspace(-6, 6, 7), torch.tensor([0.1, 2, 20])).double().T[..., None]
    )
    points, weights = map(torch.tensor, np.polynomial.hermite_e.hermegauss(80))
    exact = (mean + variance.sqrt() * points).sigmoid() @ weights / weights.sum()
    assert (link("bernoulli", mean, variance, draws).mean[:, 0] - exact).abs().max() < 0.02


def planted(kind, scale, rows=4000):
    generator, likelihood, width = seeded(), LIKELIHOODS[kind], 1 if kind == "gaussian" else 3
    mean, variance = (
        4 * normal(generator, rows, width),
        (2 * normal(generator, rows, 1)).exp().expand(-1, width),
    )
    if kind == "gaussian":
        logits = mean + (scale * variance).sqrt() * normal(generator, rows, width)
    else:
        logits = likelihood.unlink(likelihood.gaussian(mean, scale * variance).mean)
    val = Encoded(mean, targets=draw_targets(likelihood, logits, generator))
    return problem_of(likelihood, val, train=val), torch.stack([mean, variance])


def tuned(problem, outputs):
    return tune_scales(problem, Fit(propagated(problem, (), False)), outputs)(problem.all_folds).predictor


@pytest.mark.parametrize("kind", LIKELIHOODS)
def test_a_planted_scale_is_recovered_whatever_the_units_of_the_variance(kind):
    problem, outputs = planted(kind, 3.0)
    found = tuned(problem, outputs)
    assert found.variance_scale == pytest.approx(3.0, rel=0.25) and found.sharpness == pytest.approx(
        1, rel=0.15
    )
    wider = tuned(problem, outputs * torch.tensor([1, 1e6]).view(2, 1, 1))
    assert wider.variance_scale * 1e6 == pytest.approx(found.variance_scale, rel=0.02)


def test_each_prediction_is_scored_against_its_own_label_alone():
    """Labels of shape (rows, 1) would broadcast, and the best fit to every label at once is near uniform."""
    problem, outputs = planted("categorical", 3.0, rows=300)
    labels, best = problem.val.y, tuned(problem, outputs)

    def nll(predictor):
        return -predictor.finish(outputs, decompose=False).mean[torch.arange(300), labels].log().mean()

    for wider, sharper in ((1.3, 1), (0.7, 1), (1, 1.1), (1, 0.9)):
        assert nll(best) < nll(best.rescaled(best.variance_scale * wider, best.sharpness * sharper))
    assert nll(best) < 0.7 * math.log(3)


@pytest.mark.parametrize("method", METHODS, ids=type)
@pytest.mark.parametrize(("kind", "train"), [("categorical", True), ("gaussian", False)])
def test_tuning_reads_no_label_of_the_fold_that_it_leaves_out(method, kind, train):
    problem, predictions = problem_for(mlp(4, 5, 1 if kind == "gaussian" else 3), kind), []
    held, scrambled = problem.rows_of((2,)), problem.val.y.clone()
    scrambled[held] = scrambled[held.flip(0)]
    for val in (problem.val, replace(problem.val, targets=scrambled)):
        changed = replace(problem, val=val, train=problem.train if train else None, shared=SharedWork())
        fit = method.prepare(changed)(without(problem.all_folds, 2))
        predictions.append(fit.predictor.predict(val.take(held), problem.runner).total)
        torch.testing.assert_close(fit.predict_val(held).total, predictions[-1])
        assert any("no train split" in warning for warning in fit.warnings) != train
    assert torch.equal(*predictions)


def test_val_is_propagated_once_for_all_folds(monkeypatch):
    problem, sizes, moments = problem_for(mlp(4, 5, 3), "categorical", rows=100), [], Propagation.moments
    monkeypatch.setattr(Propagation, "moments", lambda *args: sizes.append(len(args[2])) or moments(*args))
    cross_fit(calibrant.SinglePass(), problem)
    assert sizes == [64, 100]  # the pilot, then val


def test_a_very_wide_posterior_does_not_compound_from_layer_to_layer():
    module = mlp(4, *[6] * 8, 3).float()
    problem = problem_for(module, "categorical")
    wide, wider = (
        calibrant.SinglePass(variances={name: size for name, _ in module.named_parameters()}).fit(problem)
        for size in (1e3, 1e9)
    )
    found, expected = (predictor.predict(problem.val, problem.runner).mean for predictor in (wider, wide))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


TEXTS = [f"{word} {number}" for number in range(20) for word in ("no", "maybe so", "yes")]


@pytest.mark.parametrize(
    ("family", "task", "method"),
    [
        ("roberta", "regression", calibrant.SinglePass(curvature="kronecker", blocks=1)),
        ("gpt2", "binary", calibrant.SinglePass(predictive="sampled", draws=8)),
        ("llama", "multiclass", calibrant.LaplaceBlocks(draws=2, blocks=1)),
    ],
)
def test_a_transformer_is_fitted_saved_and_loaded(family, task, method, tmp_path):
    outputs = {"regression": 1, "binary": 2, "multiclass": 3}[task]
    labels = [float(len(text)) if outputs == 1 else len(text) % outputs for text in TEXTS]
    module, given = tiny_module(family, outputs), {"task": task, "tokenizer": tiny_tokenizer(family)}
    with torch.no_grad():
        result = calibrant.compare(
            module, val=(TEXTS, labels), test=(["a", "b c"], labels[:2]), methods={"it": method}, **given
        )
    result.predictors["it"].save(tmp_path / "saved", include_model=True)
    frame = calibrant.load(tmp_path / "saved").predict(["a", "b c"]).drop(columns="text")
    pd.testing.assert_frame_equal(frame, result.predictions("it", "test"), check_index_type=False)
    assert (frame.epistemic > 0).all()


def test_a_fitted_predictor_runs_the_model_once_even_under_inference_mode():
    module, x, calls = mlp(4, 5, 3), normal(seeded(), 50, 4), Counter()
    module[0].register_forward_hook(lambda _, args, output: calls.update(rows=len(output)))
    with torch.inference_mode():
        predictor = calibrant.fit(module, "single-pass", val=(x, x[:, :3].argmax(1)))
        calls.clear()
        predictor.predict(x)
    assert calls["rows"] == 50


def test_an_unknown_layer_skips_single_pass_but_can_be_sampled():
    module, x = mlp(4, 4, 3), normal(seeded(), 60, 4)
    module[1] = nn.GroupNorm(2, 4).double()
    methods = {"single-pass": {}, "laplace-blocks": {"draws": 2, "blocks": 5}}
    results = calibrant.compare(module, val=(x, x[:, :3].argmax(1)), methods=methods).results
    assert results["methods"]["single-pass"]["status"] == "skipped"
    assert "the layer 1 (GroupNorm)" in results["methods"]["single-pass"]["reason"]
    assert results["methods"]["laplace-blocks"]["passes"] == 2
    assert any("blocks=5 means all of them" in warning for warning in results["warnings"])
