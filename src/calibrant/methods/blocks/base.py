"""The posterior that `single-pass` propagates and `laplace-blocks` samples."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from calibrant.core.encoded import Encoded, Inputs, Runner
from calibrant.core.errors import InputError, NotApplicable
from calibrant.core.method import Method, Problem
from calibrant.core.settings import check_choice, check_count, check_number, checked
from calibrant.methods.blocks import given_variances, laplace
from calibrant.methods.blocks.layers import linear_layers
from calibrant.methods.blocks.posterior import LayerPosterior
from calibrant.methods.blocks.survey import Survey, survey, top_layers
from calibrant.methods.gauss_newton import label_free_likelihood
from calibrant.models.internals.interior import Interior

_BLOCKS = 2
_PILOT_ROWS, _PILOT_SHARE = 64, 1e-3
_ON_VAL = (
    "There is no train split, so the curvature comes from the val inputs, without their labels. Variances on "
    "val are then lower than on new rows, and its scores may flatter the method."
)


@dataclass(frozen=True)
class BlockPosterior:
    """`narrow` says that covariances can be carried through the layers."""

    posteriors: tuple[LayerPosterior, ...]
    narrow: bool
    diagnostics: dict[str, Any]
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class BlockMethod(Method):
    """A Gaussian around the linear layers of the top `blocks` and the head, other than queries and keys.

    It is a Laplace fit on up to `curvature_rows` rows, over 2 blocks unless told otherwise. `curvature` is
    `diagonal`, `kronecker`, or `auto` for the second in a narrow MLP and the first elsewhere. `variances`, a
    safetensors file or a dict by parameter name, replaces that fit, in every block unless told otherwise.
    """

    blocks: int | None = checked(None, check_count, least=0)
    curvature: str = checked("auto", check_choice, choices=("auto", "diagonal", "kronecker"))
    prior_precision: float | None = checked(None, check_number)
    curvature_rows: int = checked(1000, check_count)
    variances: str | os.PathLike[str] | Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.variances is None:
            return
        given_variances.read_variances(self.variances)
        if self.curvature == "kronecker" or self.prior_precision is not None:
            raise InputError("variances replaces the Laplace fit. Leave out curvature and prior_precision.")

    def settings(self) -> dict[str, Any]:
        shown = {field.name: getattr(self, field.name) for field in fields(self)}
        if isinstance(self.variances, Mapping):
            return shown | {"variances": f"a dict of {len(self.variances)} parameters"}
        return shown | {"variances": None if self.variances is None else os.fspath(self.variances)}

    def check(self, runner: Runner, sample: Inputs) -> None:
        with runner.interior(sample) as inside:
            self.surveyed(inside, sample)

    def surveyed(self, inside: Interior, sample: Inputs) -> tuple[Survey, int]:
        """The uncertain layers, and the number of blocks that they were chosen from."""
        if self.variances is None:
            layers, count = top_layers(inside, sample, _BLOCKS if self.blocks is None else self.blocks)
        else:
            variances = given_variances.read_variances(self.variances)
            given_variances.check_names(variances, inside.module)
            layers, count = top_layers(inside, sample, self.blocks)
            layers = given_variances.covered(variances, layers)
        found = survey(inside, sample, layers)
        if self.curvature == "kronecker" and (obstacle := laplace.kronecker_obstacle(found.outputs)):
            raise NotApplicable(obstacle)
        return found, count

    def posterior(self, problem: Problem) -> BlockPosterior:
        assert problem.runner is not None and problem.val.inputs is not None
        with problem.runner.interior(problem.val.inputs) as inside:
            layers, count = self.surveyed(inside, problem.val.inputs)
            found = self._fitted(problem, inside, layers) if self.variances is None else self._given(layers)
        weights = sum(part.spectrum.numel() for part in found.posteriors)
        diagnostics = {"blocks": count, "uncertain_weights": weights} | found.diagnostics
        fewer = (
            f"The model has only {count} blocks of linear layers, so blocks={self.blocks} means all of them."
        )
        warnings = found.warnings + (fewer,) * (count < (self.blocks or 0))
        return replace(found, diagnostics=diagnostics, warnings=warnings)

    def _given(self, layers: Survey) -> BlockPosterior:
        variances = given_variances.read_variances(self.variances)
        posteriors = tuple(given_variances.as_posterior(variances, *pair) for pair in layers.outputs.items())
        warnings = given_variances.unused_warning(variances, list(layers.outputs))
        return BlockPosterior(posteriors, layers.narrow, {}, warnings)

    def _fitted(self, problem: Problem, inside: Interior, layers: Survey) -> BlockPosterior:
        structure = self.curvature
        if structure == "auto":
            cheap = layers.narrow and laplace.kronecker_obstacle(layers.outputs) is None
            structure = "kronecker" if cheap else "diagonal"
        split = problem.val if problem.train is None else problem.train
        used = min(len(split), self.curvature_rows)

        def curvatures() -> tuple[list[LayerPosterior], float]:
            generator = problem.generator()
            rows = split.take(torch.randperm(len(split), generator=generator)[:used])
            signs = torch.randint(2, rows.logits.shape, generator=generator) * 2 - 1
            assert rows.inputs is not None
            parts = laplace.fit_curvatures(
                inside, rows.inputs, layers.outputs, label_free_likelihood(problem), structure, signs
            )
            distinct = len(set(rows.inputs.ids()))
            parts = [part.scaled(len(split) / used).shareable(distinct) for part in parts]
            return parts, laplace.evidence_precision([part.spectrum for part in parts], layers.outputs)

        key = ("block curvature", tuple(layer.index for layer in layers.outputs), structure, used)
        parts, by_evidence = problem.shared.get(key, curvatures)
        precision = self.prior_precision or by_evidence
        return BlockPosterior(
            tuple(replace(part, spectrum=(part.spectrum + precision).reciprocal()) for part in parts),
            layers.narrow,
            {"curvature": structure, "curvature_rows": used, "prior_precision": precision},
            (_ON_VAL,) if problem.train is None else (),
        )


def pilot(problem: Problem, posteriors: tuple[LayerPosterior, ...]) -> tuple[Encoded, float]:
    """A few val rows, and a scale on the covariance so small that the logits answer to the weights linearly."""
    assert problem.runner is not None and problem.val.inputs is not None
    with problem.runner.interior(problem.val.inputs) as inside:
        layers = linear_layers(inside.module)
        norm = sum(layers[p.index].matrix(p.outputs).square().sum().item() for p in posteriors)
    trace = sum(posterior.spectrum.sum().item() for posterior in posteriors)
    rows = problem.val.take(torch.randperm(len(problem.val), generator=problem.generator())[:_PILOT_ROWS])
    return rows, _PILOT_SHARE * norm / trace if norm * trace > 0 else 1.0
