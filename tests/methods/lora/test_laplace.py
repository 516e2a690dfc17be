"""Laplace-LoRA against dense float64 algebra on PEFT's own parameters."""

from dataclasses import replace

import pytest
import torch

from calibrant import LaplaceLoRA
from calibrant.core.errors import NotApplicable
from calibrant.core.method import SharedWork
from calibrant.methods.crossfit import cross_fit
from calibrant.methods.lora import curvature
from tests.methods.lora.adapted import Pooled, adapted, problem_on
from tests.methods.problems import normal, seeded

PRIOR = 0.7


@pytest.fixture(autouse=True)
def any_number_of_axes(request, monkeypatch):
    """The dense oracles are exact only on a row or two, of which no axis would be saved."""
    if "few_rows" not in request.node.name:
        monkeypatch.setattr("calibrant.methods.lora.laplace.FEWEST_ROWS", 0.01)


def linears(module):
    return [
        part["default"] for layer in (module.second, module.first) for part in (layer.lora_A, layer.lora_B)
    ]


def hessian(likelihood, logits):
    dense = likelihood.link(logits)
    return torch.autograd.functional.hessian(lambda z: likelihood.loss(z, dense), logits)


def dense_curvatures(module, problem, rank=None):
    """Σ gΛgᵀ ⊗ mean(aaᵀ) for each matrix, over every row and position."""
    x, seen = problem.train.inputs.columns["0"], {}
    hooks = [
        part.register_forward_hook(lambda m, i, o: seen.update({m: (i[0], o)})) for part in linears(module)
    ]
    logits = module(x)
    for hook in hooks:
        hook.remove()
    hessians = torch.stack([hessian(problem.likelihood, z) for z in logits.detach()])
    for part in linears(module):
        a, output = seen[part]
        g = torch.stack([torch.autograd.grad(z.sum(), output, retain_graph=True)[0] for z in logits.T])
        a = a.detach().flatten(0, 1)
        factors = [torch.einsum("crti,rcd,drtj->ij", g, hessians, g), a.T @ a / len(a)]
        if rank is not None:
            wide = int(len(factors[1]) > len(factors[0]))
            values, vectors = torch.linalg.eigh(factors[wide])
            factors[wide] = vectors[:, -rank:] * values[-rank:] @ vectors[:, -rank:].T
        yield torch.kron(*(factor.contiguous() for factor in factors))


def jacobians(module, row):
    weights = [part.weight for part in linears(module)]
    each = [torch.autograd.grad(z, weights, retain_graph=True) for z in module(row[None])[0]]
    return [torch.stack(parts).flatten(1) for parts in zip(*each, strict=True)]


def dense_covariance(module, curvatures, row):
    pairs = zip(jacobians(module, row), curvatures, strict=True)
    return sum(j @ torch.linalg.solve(h + PRIOR * torch.eye(len(h), dtype=h.dtype), j.T) for j, h in pairs)


def covariance(predictor, problem):
    root = predictor.outputs(problem.val, problem.runner)[1:]
    return torch.einsum("krc,krd->rcd", root, root)


@pytest.mark.parametrize(
    ("kind", "rank"), [("multiclass", 10), ("multilabel", 10), ("regression", 10), ("multiclass", 2)]
)
def test_the_covariance_is_the_dense_inverse(kind, rank):
    module = adapted(Pooled)
    problem = problem_on(module, kind, rows=10, positions=3)
    found = covariance(LaplaceLoRA(rank=rank, prior_precision=PRIOR).fit(problem), problem)
    curvatures = list(dense_curvatures(module, problem, rank))
    torch.testing.assert_close(
        found[3], dense_covariance(module, curvatures, problem.val.inputs.columns["0"][3])
    )


def test_for_copies_of_one_token_the_curvature_is_the_gauss_newton_matrix_summed_over_rows():
    module = adapted(Pooled)
    problem = problem_on(module, rows=5, positions=1)
    problem = replace(problem, train=problem.train.take(torch.zeros(7, dtype=torch.long)))
    inner = hessian(problem.likelihood, problem.train.logits[0])
    exact = [7 * j.T @ inner @ j for j in jacobians(module, problem.train.inputs.columns["0"][0])]
    found = covariance(LaplaceLoRA(prior_precision=PRIOR).fit(problem), problem)
    torch.testing.assert_close(found[0], dense_covariance(module, exact, problem.val.inputs.columns["0"][0]))


def test_batch_size_changes_nothing_even_with_a_sketch_and_random_probes(monkeypatch):
    monkeypatch.setattr(curvature, "_OVERSAMPLING", 2)
    problem, method = problem_on(adapted(Pooled, 6), rows=10), LaplaceLoRA(rank=2, prior_precision=PRIOR)
    whole = covariance(method.fit(problem), problem)
    with problem.runner.interior(problem.val.inputs) as inside:
        inside.network.budget = 6
        assert len(list(inside.batches(problem.val.inputs))) == 4
    monkeypatch.setattr(curvature, "_VALUES_AT_ONCE", 1000)
    torch.testing.assert_close(covariance(method.fit(problem), problem), whole)


def test_random_probes_have_the_hessian_as_their_mean():
    problem = problem_on(adapted(Pooled), rows=5)
    logits = normal(seeded(), 6)
    probes = curvature._probes(problem.likelihood, logits.expand(500, -1), torch.arange(500), 0)
    sums = torch.einsum("krc,krd->rcd", probes, probes)
    assert ((sums.mean(0) - hessian(problem.likelihood, logits)).abs() < 4 * sums.std(0) / 500**0.5).all()


def test_the_evidence_is_highest_at_its_prior_with_squared_norms_and_no_label():
    module = adapted(Pooled)
    problem = problem_on(module, rows=20)
    problem = replace(
        problem, val=replace(problem.val, targets=None), train=replace(problem.train, targets=None)
    )
    predictor = cross_fit(LaplaceLoRA(evidence=True), problem).fit.predictor
    curvatures = list(dense_curvatures(module, problem))
    norm = sum(part.weight.square().sum() for part in linears(module))

    def evidence(prior):
        return -prior * norm / 2 - sum((torch.eye(len(h)) + h / prior).logdet() for h in curvatures) / 2

    best = predictor.prior_precision
    assert predictor.sharpness == 1 and evidence(best) > max(evidence(best * 1.01), evidence(best / 1.01))


def test_the_prediction_averages_the_softmax_over_correlated_logits():
    problem = problem_on(adapted(Pooled), rows=5)
    predictor = replace(LaplaceLoRA(prior_precision=PRIOR, draws=4000).fit(problem), sharpness=1.0)
    root = torch.linalg.cholesky(covariance(predictor, problem))
    probs = (problem.val.logits + (root @ normal(seeded(9), 8000, 5, 3, 1))[..., 0]).softmax(2)
    error = predictor.predict(problem.val, problem.runner).mean - probs.mean(0)
    assert (error.abs() < 4 * probs.std(0) * (1 / 2000 + 1 / 8000) ** 0.5).all()


def test_a_regression_with_no_train_split_follows_the_units_of_its_targets():
    variances = []
    for unit in (1, 100):
        module = adapted(Pooled, 1)
        module.head.weight.data *= unit
        module.head.bias.data *= unit
        problem = problem_on(module, "regression", rows=40, train=False)
        targets = problem.val.logits + unit * normal(seeded(), 40, 1)
        problem = replace(problem, val=replace(problem.val, targets=targets), shared=SharedWork())
        variances.append(cross_fit(LaplaceLoRA(), problem).out_of_fold.variance / unit**2)
    torch.testing.assert_close(*variances, rtol=1e-3, atol=0)
    assert 0.5 < variances[0].mean() < 2


def test_too_many_outputs_are_refused_with_the_figure():
    problem = problem_on(adapted(Pooled, 1000), rows=100)
    with pytest.raises(NotApplicable, match=r"1,000 outputs on 100 val rows would take 7\.5 GiB"):
        LaplaceLoRA().fit(problem)


def test_few_rows_keep_too_few_directions_to_span_them():
    factors = LaplaceLoRA(prior_precision=PRIOR).fit(problem_on(adapted(Pooled), rows=10)).factors
    assert {factor.wide.shape[1] for factor in factors} == {2}
