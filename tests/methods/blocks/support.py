"""Small models and posteriors, and the variance of their logits by independent means."""

from dataclasses import replace
from functools import cache
from itertools import pairwise

import torch
from torch import nn

from calibrant.core.encoded import Encoded
from calibrant.core.likelihood import Categorical
from calibrant.methods.blocks.laplace_blocks import BlockDraws
from calibrant.methods.blocks.layers import linear_layers
from calibrant.methods.blocks.posterior import LayerPosterior
from calibrant.methods.blocks.propagation import Propagation
from calibrant.models import TextInputs, open_model
from calibrant.models.inputs import TensorInputs
from tests.methods.problems import LIKELIHOODS, draw_targets, normal, problem_of, seeded
from tests.tiny_models import TEXT_FAMILIES, tiny_module, tiny_tokenizer

FAMILIES = (*TEXT_FAMILIES, "vit")
TEXTS = TextInputs(["a longer text", "a", "a long text", "short", "another text", "sixth"])


def seeded_module(build, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return build().double().eval()


def mlp(*sizes, activation=nn.Tanh):
    def build():
        parts = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), activation())]
        return nn.Sequential(*parts[:-1])

    return seeded_module(build)


@cache
def family_case(family, **settings):
    """An open model, and rows for it. Tests share it."""
    module = tiny_module(family, **settings)
    if family == "vit":
        return open_model(module), TensorInputs({"0": normal(seeded(), 6, 3, 8, 8).float()})
    return open_model(module, tokenizer=tiny_tokenizer(family)), TEXTS


def random_posterior(layer, size=0.01, kronecker=False):
    generator, (outputs, inputs) = seeded(layer.index), layer.stored.shape
    inputs += layer.bias is not None
    spectrum = size * normal(generator, outputs, inputs).exp()
    bases = [torch.linalg.qr(normal(generator, n, n))[0] for n in (outputs, inputs) if kronecker]
    return LayerPosterior(layer.index, torch.arange(outputs), spectrum, *bases)


def posteriors_of(module, *names, **settings):
    """For the layers whose names end in one of `names`, or for all."""
    layers = [layer for layer in linear_layers(module) if layer.name.endswith(names or "")]
    return tuple(random_posterior(layer, **settings) for layer in layers)


def dense_covariance(posterior):
    """Of the matrix, flattened by rows."""
    sides = zip((posterior.output_basis, posterior.input_basis), posterior.spectrum.shape, strict=True)
    basis = torch.kron(*(torch.eye(n).double() if u is None else u.double().contiguous() for u, n in sides))
    return basis * posterior.spectrum.flatten() @ basis.T


def moments(module, posteriors, *args, full=False, centred=False, width=None):
    """The logits and their variances, of a module that is called directly."""
    with torch.no_grad():
        width = width or module(*(arg.clone() for arg in args)).shape[1]
        with Propagation(posteriors, width, centred, full).watching(module) as variance_of:
            logits = module(*args)
            return logits, variance_of(logits)


def linearised(module, posteriors, x):
    """diag JΣJᵀ, with J from autograd."""
    layers, total = linear_layers(module), 0
    for posterior in posteriors:
        name = layers[posterior.index].name
        weights = {key: value for key, value in module.named_parameters() if key.rpartition(".")[0] == name}
        parts = torch.func.jacrev(lambda w: torch.func.functional_call(module, w, (x,)))(weights).values()
        jacobian = torch.cat([part if part.ndim == 4 else part[..., None] for part in parts], -1).flatten(2)
        total = total + (jacobian @ dense_covariance(posterior) * jacobian).sum(-1)
    return total.detach()


def sampled(model, inputs, posteriors, draws, scale=1.0):
    predictor = BlockDraws(Categorical(), 1.0, posteriors, scale, draws, 0)
    return predictor.outputs(Encoded(torch.zeros(len(inputs), 1), inputs=inputs), model)


def agrees_with_draws(variance, draws):
    """Whether it is within 4.5 standard errors of the variance of these independent draws, everywhere."""
    squares = (draws - draws.mean(0)).square()
    return bool(((squares.mean(0) - variance).abs() <= 4.5 * squares.std(0) / len(draws) ** 0.5).all())


def problem_for(module, kind, rows=60):
    """Labels drawn from the module's own predictive."""
    model, likelihood, generator = open_model(module), LIKELIHOODS[kind], seeded()

    def split():
        encoded = model.encode(TensorInputs({"0": normal(generator, rows, 4)}), cache=False).encoded
        return replace(encoded, targets=draw_targets(likelihood, encoded.logits, generator))

    return problem_of(likelihood, split(), train=split(), runner=model)
