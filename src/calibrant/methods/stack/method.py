"""The stack, which extends layer-stack temperature scaling (Khalifa et al. 2022)."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from calibrant.core.encoded import Encoded, Runner
from calibrant.core.errors import InputError
from calibrant.core.method import Fit, FittedMethod, Method, Problem, Tuner, without
from calibrant.core.prediction import Prediction
from calibrant.core.privacy import FEWEST_ROWS
from calibrant.core.settings import check_count, checked
from calibrant.methods.scaling.temperature import temperature_on
from calibrant.methods.sharpness import antithetic_normal
from calibrant.methods.stack.families import Family, family_of
from calibrant.methods.stack.members import Depth, fit_depth, states_at
from calibrant.methods.stack.pool import fit_pool

_DRAWS = 16
_VALUES_AT_ONCE = 2**15


@dataclass(frozen=True)
class Pooled(FittedMethod, tag="stack"):
    """Σ w_m z_m over the model and then each depth's members.

    The epistemic part comes from fixed draws of the pool's weights and of the probes' logits.
    """

    family: Family
    depths: tuple[Depth, ...]
    weights: Tensor  # (members,)
    weight_draws: Tensor  # (draws, members)
    noise: Tensor  # (draws, width)

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(depth.layer for depth in self.depths if depth.layer is not None)

    def predict(self, rows: Encoded, runner: Runner | None = None) -> Prediction:
        parts = rows.chunks(max(1, _VALUES_AT_ONCE // rows.logits.shape[1]))
        return Prediction.concat(
            [self.pool(*opinions(self.family, self.depths, part), part.logits) for part in parts]
        )

    def pool(self, members: Tensor, spreads: Tensor, logits: Tensor) -> Prediction:
        """From `opinions`. The model's own `logits` rule out absent options."""
        spread = torch.tensordot(self.weights.square(), spreads.double().square(), 1).sqrt()
        draws = torch.tensordot(self.weight_draws, members.double(), 1) + spread * self.noise[:, None]
        pooled, restrict = torch.tensordot(self.weights, members.double(), 1), self.family.likelihood.restrict
        return self.family.prediction(restrict(pooled, logits), restrict(draws, logits))


def opinions(family: Family, depths: tuple[Depth, ...], rows: Encoded) -> tuple[Tensor, Tensor]:
    """Every member's natural parameters and their standard deviations, the model's first."""
    model = family.of_model(rows.logits)[None]
    members, spreads = zip(
        (model, torch.zeros_like(model)), *(d.opinions(rows, family) for d in depths), strict=True
    )
    return family.likelihood.restrict(torch.cat(members), rows.logits, 0.0), torch.cat(spreads)


@dataclass(frozen=True, kw_only=True)
class Stack(Method):
    """Pool the model's output with a probe and a kernel vote at each of `depths` layers, and at the head's input.

    The members are fitted on train and the weights on val. With no train split the members are fitted on val
    too, and the weights on their out-of-fold predictions. A vote's bank is made of at most `bank_size`
    labelled rows in `bank_dimensions` dimensions. It holds means of about `rows_per_mean` of them. At 1 it holds
    the rows themselves, so that the saved predictor is as private as they are.
    """

    depths: int = checked(4, check_count)
    bank_size: int = checked(10_000, check_count)
    bank_dimensions: int = checked(384, check_count)
    rows_per_mean: int = checked(10, check_count)

    def __post_init__(self) -> None:
        super().__post_init__()
        if 1 < self.rows_per_mean < FEWEST_ROWS:
            raise InputError(
                f"rows_per_mean is {self.rows_per_mean}, which hides no row. Give {FEWEST_ROWS} or more, or 1 to "
                "save single rows."
            )

    def layers_of(self, rows: Encoded) -> list[str | None]:
        """Evenly spaced from the first to the last. The head's input is left out if a layer already is it."""
        names = list(rows.layers)
        count = min(self.depths, len(names))
        steps = reversed(range(count))
        chosen: list[str | None] = [
            names[-1 - (len(names) - 1) * step // max(1, count - 1)] for step in steps
        ]
        if rows.features is not None and not any(
            torch.equal(states_at(rows, n), rows.features.float()) for n in chosen
        ):
            chosen.append(None)
        return chosen

    def prepare(self, problem: Problem) -> Tuner:
        members, layers, like = (
            Members(self, problem),
            self.layers_of(problem.val),
            problem.val.logits.float(),
        )
        family = members.family

        def tune(folds: tuple[int, ...]) -> Fit:
            if problem.train is None and len(folds) < 2:
                return Fit(temperature_on(problem, folds)[0])
            rows = torch.cat([problem.rows_of((fold,)) for fold in folds])
            model = family.of_model(problem.val.logits[rows])[None]
            voices = torch.cat([model, *(members.held_out(layer, folds) for layer in layers)])
            return weigh(
                family,
                tuple(members.depth(layer, folds) for layer in layers),
                family.likelihood.restrict(voices, problem.val.logits[rows], 0.0),
                members.coded[rows],
                like[rows],
                problem.generator(),
            )[0]

        return tune


class Members:
    """Each depth's members, fitted once for a stack and for its early exits."""

    def __init__(self, stack: Stack, problem: Problem) -> None:
        self.stack, self.problem = stack, problem
        self.family = family_of(problem.likelihood, (problem.train or problem.val).logits)
        self.coded = self.family.code(problem.val.y, problem.val.logits.float())

    def depth(self, layer: str | None, folds: tuple[int, ...]) -> Depth:
        """Fitted on train, or without it on these folds of val."""
        stack, problem = self.stack, self.problem

        def fit() -> Depth:
            rows = problem.train or problem.val.take(problem.rows_of(folds))
            bank = torch.randperm(len(rows), generator=problem.generator())[: stack.bank_size]
            states, coded = states_at(rows, layer), self.family.code(rows.y, self.coded)
            return fit_depth(
                layer, states, coded, self.family, bank, stack.bank_dimensions, stack.rows_per_mean
            )

        return problem.shared.get(self._key(layer, folds), fit)

    def held_out(self, layer: str | None, folds: tuple[int, ...]) -> Tensor:
        """(members, rows, width) opinions of these folds' rows, one fold after another, by members that saw none."""

        def on(fold: int) -> Tensor:
            problem, others = self.problem, without(folds, fold)

            def opine() -> Tensor:
                rows = problem.val.take(problem.rows_of((fold,)))
                return self.depth(layer, others).opinions(rows, self.family)[0]

            return problem.shared.get((self._key(layer, others), fold), opine)

        return torch.cat([on(fold) for fold in folds], 1)

    def _key(self, layer: str | None, folds: tuple[int, ...]) -> Hashable:
        return self.stack, layer, None if self.problem.train else folds, self.problem.seed


def weigh(
    family: Family,
    depths: tuple[Depth, ...],
    members: Tensor,
    coded: Tensor,
    logits: Tensor,
    generator: torch.Generator,
) -> tuple[Fit, list[int]]:
    """Pool all members, keep the heaviest probe and vote of each depth, and pool those. It also lists them."""
    names = [("model", "model"), *((d.layer or "features", kind) for d in depths for kind in d.kinds)]
    units = family.units(members, coded)
    sizes = fit_pool(family, members, coded, logits)[0] * units
    heaviest = {
        name: max((i for i, n in enumerate(names) if n == name), key=lambda i: sizes[i].item())
        for name in names
    }
    kept = [i for i in heaviest.values() if i == 0 or sizes[i] > 0]
    weights, hessian = fit_pool(family, members[kept], coded, logits)

    values, axes = torch.linalg.eigh(hessian / torch.outer(units[kept], units[kept]))
    root = axes * values.clamp_min(1).rsqrt() @ axes.T / units[kept]
    draws = (weights + antithetic_normal(_DRAWS, weights.shape, generator, weights) @ root).abs()
    noise = antithetic_normal(_DRAWS, members.shape[2:], generator, weights)
    flags = (i in kept for i in range(1, len(names)))
    pruned = (depth.only([next(flags) for _ in depth.kinds]) for depth in depths)
    predictor = Pooled(family, tuple(depth for depth in pruned if depth.kinds), weights, draws, noise)

    shares = dict(
        zip(
            kept,
            (weights * units[kept] / (weights * units[kept]).sum().clamp_min(1e-12)).tolist(),
            strict=True,
        )
    )
    listed: list[dict[str, Any]] = [
        {"layer": layer, "kind": kind, "weight": shares.get(i, 0.0)} for (layer, kind), i in heaviest.items()
    ]
    return Fit(predictor, {"members": listed}), kept
