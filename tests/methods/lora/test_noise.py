"""The law of each kind of noise, against its closed form."""

import peft
import pytest
import torch

import calibrant
from calibrant.core.likelihood import Categorical
from calibrant.methods.lora.mc_dropout import AdapterDropout
from calibrant.methods.lora.noise import AdapterNoise, directions, spread
from calibrant.models.adapters.lora import adapter_layers
from tests.methods.lora.adapted import (
    RANK,
    SCALE,
    Pooled,
    Tokens,
    adapted,
    covariance_errors,
    encoded,
    matrices,
    problem_on,
    tokens,
)

SIGMA, DRAWS = 0.3, 400


def deviations(module, x, **settings):
    """Independent draws of one row's outputs about their mean."""
    rows, runner = encoded(module, x)
    drawn = AdapterNoise(SIGMA, DRAWS, 0, **settings).logits(rows.inputs, runner)[:, 0] - rows.logits
    torch.testing.assert_close(drawn[::2], -drawn[1::2])
    return drawn[::2]


def projector(b):
    return b @ torch.linalg.pinv(b)


@pytest.mark.parametrize("shape", ["low-rank", "constant", "full-rank"])
def test_output_covariance_within_and_between_tokens(shape):
    module, x = adapted(Tokens), tokens(1) + 1
    b = matrices(module.first)[1]
    laws = {
        "low-rank": SCALE**2 * projector(b),
        "constant": SCALE**2 * b @ b.T,
        "full-rank": torch.eye(3).double(),
    }
    drawn = deviations(module, x, shape=shape)
    for name, law in laws.items():
        errors = covariance_errors(drawn, SIGMA**2 * torch.kron(x[0] @ x[0].T, law))
        assert (errors.max() < 4) == (name == shape)


def test_per_token_noise_has_the_same_variance_and_no_link_between_tokens():
    module, x = adapted(Tokens), tokens(1) + 2
    law, gram = (SCALE * SIGMA) ** 2 * projector(matrices(module.first)[1]), x[0] @ x[0].T
    drawn = deviations(module, x, per_token=True)
    assert covariance_errors(drawn, torch.kron(gram.diag().diag(), law)).max() < 4
    assert covariance_errors(drawn, torch.kron(gram, law)).max() > 4


def test_vera_noise_spans_b_with_both_diagonals_folded_in():
    module, x = adapted(Tokens, config=peft.VeraConfig(r=RANK, target_modules=["first"])), tokens(1, 1)
    update = module.first.get_delta_weight("default").detach()
    expected = SIGMA**2 * x.square().sum() * update @ torch.linalg.pinv(update, rtol=1e-9)
    assert covariance_errors(deviations(module, x), expected).max() < 4


def test_the_noise_is_the_papers_and_survives_regrouping_which_constant_noise_does_not():
    module, other = adapted(Tokens), adapted(Tokens)
    (a, b), q = matrices(other.first), torch.tensor([[3.0, 1.0], [0.0, 0.2]]).double()
    a[:], b[:] = q.inverse() @ a, b @ q
    torch.testing.assert_close(module(tokens(2)), other(tokens(2)))

    def law(of, shape):
        matrix = spread(adapter_layers(of)[0], shape)
        return matrix @ matrix.T

    u, d, _ = torch.linalg.svd(b, full_matrices=False)
    torch.testing.assert_close(law(other, "low-rank"), SCALE**2 * (u * d) @ (1 / d**2).diag() @ (u * d).T)
    torch.testing.assert_close(law(module, "low-rank"), law(other, "low-rank"))
    assert not torch.allclose(law(module, "constant"), law(other, "constant"), rtol=0.5)


def test_a_null_direction_gets_no_noise():
    module = adapted(Tokens)
    b = matrices(module.first)[1]
    b[:, 1] = 2 * b[:, 0]
    found = directions(adapter_layers(module)[0])
    torch.testing.assert_close(found @ found.T, projector(b[:, :1]))
    b.zero_()
    rows, runner = encoded(module, tokens(2))
    assert not directions(adapter_layers(module)[0]).any()
    with pytest.raises(calibrant.InputError, match="zero in every layer"):
        calibrant.TFB().check(runner, rows.inputs)


@pytest.mark.parametrize("settings", [{}, {"per_token": True}, {"shape": "full-rank"}, {"layer": 0}])
def test_no_noise_is_the_adapter_even_after_noisy_passes(settings):
    rows, runner = encoded(adapted(Pooled), tokens(7))
    assert not torch.allclose(AdapterNoise(SIGMA, 2, 0, **settings).logits(rows.inputs, runner), rows.logits)
    assert torch.equal(AdapterNoise(0.0, 2, 0, **settings).logits(rows.inputs, runner)[1], rows.logits)


def test_dropout_has_the_closed_form_variance_and_leaves_the_base_layer_alone():
    module, x, rate = adapted(Tokens), tokens(1), 0.25
    (a, b), (rows, runner) = matrices(module.first), encoded(module, x)
    drawn = AdapterDropout(Categorical(), 1.0, rate, 300, 0).outputs(rows, runner)[:, 0] - rows.logits
    update = SCALE * b @ a
    expected = torch.block_diag(*(rate / (1 - rate) * update * token**2 @ update.T for token in x[0]))
    assert covariance_errors(drawn, expected).max() < 4 < covariance_errors(drawn, expected / 2).max()
    assert (drawn.mean(0).abs() < 4 * drawn.std(0) / 300**0.5).all()


def test_dropout_leaves_the_models_own_off_and_takes_the_adapters_rate():
    module = adapted(Pooled, lora_dropout=0.3)
    for layer in (module.first, module.second):
        matrices(layer)[1].zero_()
    problem = problem_on(module, rows=10)
    predictor = calibrant.MCDropoutLoRA(draws=3).fit(problem)
    assert predictor.rate == 0.3
    assert torch.equal(predictor.outputs(problem.val, problem.runner)[2], problem.val.logits)
    problem = problem_on(adapted(Pooled), rows=10)
    assert "without dropout" in calibrant.MCDropoutLoRA().prepare(problem)(problem.all_folds).warnings[0]
