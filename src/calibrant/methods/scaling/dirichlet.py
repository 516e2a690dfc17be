"""Dirichlet calibration with off-diagonal and intercept regularisation (Kull et al. 2019)."""

from dataclasses import dataclass

from torch import Tensor

from calibrant.core.method import Fit, Method, Problem, Tuner, unconverged
from calibrant.core.settings import check_number, checked
from calibrant.methods.scaling.affine import Affine, AffineFit, check_matrix_size, log_scores, matrix_penalty
from calibrant.methods.scaling.floor import floored
from calibrant.methods.scaling.temperature import Tempered

_PER_WEIGHT = (10.0, 1.0, 0.1, 0.01, 1e-3, 1e-4)


@dataclass(frozen=True, kw_only=True)
class Dirichlet(Method):
    """softmax(W log p + b), at a cost λ · (mean of the off-diagonal W² + mean of b²).

    `penalty` is λ. Left out, it is lowered by decades while a held-out fold improves. The paper leaves the
    diagonal free; here it has a unit Gaussian prior around 1, so that a class with no rows keeps a probability.
    """

    penalty: float | None = checked(None, check_number)

    @floored
    def prepare(self, problem: Problem) -> Tuner:
        classes = problem.val.logits.shape[1]
        check_matrix_size(classes)
        base = Tempered(problem.likelihood, 1.0, 0.0)
        x, pairs = log_scores(base, problem.val.logits), classes * (classes - 1)

        def on(folds: tuple[int, ...]) -> AffineFit:
            rows = problem.rows_of(folds)
            return AffineFit(problem.likelihood, x[rows], problem.val.y[rows], diagonal=False)

        def costs(fit: AffineFit, strength: float) -> Tensor:
            return matrix_penalty(
                classes, diagonal=0.5 / len(fit.x), off_diagonal=strength / pairs, bias=strength / classes
            )

        def search(folds: tuple[int, ...]) -> tuple[float, Tensor | None]:
            best, lowest, shift = _PER_WEIGHT[0] * pairs, float("inf"), None
            if len(folds) > 1:
                inner, held = on(folds[:-1]), on(folds[-1:])
                for strength in (weight * pairs for weight in _PER_WEIGHT):
                    trial = inner.solve(costs(inner, strength), shift).point
                    if (loss := held.loss(trial)[0]) >= lowest:
                        break
                    best, lowest, shift = strength, loss, trial
            return best, shift

        def tune(folds: tuple[int, ...]) -> Fit:
            strength, start = search(folds) if self.penalty is None else (self.penalty, None)
            fit = on(folds)
            best = fit.solve(costs(fit, strength), start)
            return Fit(Affine(base, best.point, False), {"penalty": strength}, unconverged(best))

        return tune
