"""Fit a method on all of val, and predict each val row from a fit that never saw it."""

import time
from dataclasses import dataclass, replace

import torch

from calibrant.core.method import Fit, Method, Problem, without
from calibrant.core.prediction import Prediction


@dataclass(frozen=True)
class CrossFit:
    """`seconds` is what the method would cost alone: it includes the work shared with other methods."""

    fit: Fit
    out_of_fold: Prediction
    seconds: float


def cross_fit(method: Method, problem: Problem) -> CrossFit:
    start = time.perf_counter()
    problem.shared.settle()
    with torch.no_grad():
        tune, folds = method.prepare(problem), problem.all_folds
        held, pieces = [problem.rows_of((fold,)) for fold in folds], []
        for fold, rows in zip(folds, held, strict=True):
            fit = tune(without(folds, fold))
            if fit.predict_val is None:
                pieces.append(fit.predictor.predict(problem.val.take(rows), problem.runner))
            else:
                pieces.append(fit.predict_val(rows))
        final = replace(tune(folds), predict_val=None)
    out_of_fold = Prediction.concat(pieces).take(torch.cat(held).argsort())
    if not (out_of_fold.mean.isfinite().all() and out_of_fold.total.isfinite().all()):
        raise FloatingPointError("Its predictions on val are not finite.")
    return CrossFit(final, out_of_fold, time.perf_counter() - start + problem.shared.settle())
