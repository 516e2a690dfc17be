"""`audit tempering`: sweep a Laplace posterior's temperature and prior, and certify its Gibbs error."""

import time
from dataclasses import asdict

import numpy as np
import torch

from calibrant.commands.audit_tempering import page
from calibrant.commands.audit_tempering.posterior import evidence_variance, standard_noise
from calibrant.commands.audit_tempering.subjects import check_network, head_subject, network_subject
from calibrant.commands.audit_tempering.sweep import LEAST_ROWS, Bench, certify, grid
from calibrant.core.encoded import Progress
from calibrant.core.errors import InputError
from calibrant.core.results import Results, header, strict
from calibrant.core.settings import check_choice, check_count
from calibrant.decisions.certify import independent_rows, percent
from calibrant.engine.request import Request
from calibrant.engine.results import Result
from calibrant.engine.setup import Checked, Setup, check, encode
from calibrant.methods.crossfit import cross_fit
from calibrant.methods.scaling.temperature import Temperature
from calibrant.models.loading.provenance import among, hashes_of, read_seen

_METRICS = ("error", "nll", "ece")


@torch.inference_mode(False)
def run_tempering(request: Request, weights: str, draws: int, progress: Progress) -> Result:
    start = time.perf_counter()
    check_choice("weights", weights, ("head", "all"))
    check_count("draws", draws)
    if request.splits.train is None:
        raise InputError("The audit needs the train split, which gives the posterior its curvature.")
    checked = check(request, needs_test=False)
    task, model = checked.source.task, checked.source.network
    if model is None:
        raise InputError("The tempering audit needs a model with a head of its own. Fine-tune one first.")
    if task.kind == "regression":
        raise InputError("The tempering audit is for classifiers: its bounds are on the error rate.")
    if weights == "all":
        check_network(model.affine_layers())
    elif model.head is None:
        raise InputError(f"{model.head_problem} Use --weights all.")
    fresh, kept = _certifiable_rows(checked)
    setup, fit_start = encode(checked, progress), time.perf_counter()
    problem, generator = setup.problem, setup.problem.generator()
    assert problem.train is not None
    if weights == "all":
        subject = network_subject(problem.likelihood, model.affine_layers(), problem.train, task.narrow)
    else:
        assert problem.head is not None
        subject = head_subject(problem.likelihood, problem.head, problem.train)
    benches: dict[str, Bench] = {
        name: Bench(task, subject, setup.parts[name]) for name in ("val", "test") if name in setup.parts
    }

    variance = evidence_variance(subject)
    settings, sweep = grid(subject, variance), list[Results]()
    # Every setting gets the same noise, so that the curves are smooth.
    noise = list(standard_noise(subject, draws, generator))
    for done, setting in enumerate(settings, 1):
        scores = {name: bench.run(setting, noise) for name, bench in benches.items()}
        sweep.append(asdict(setting) | {"kl": setting.divergence(subject)} | scores.pop("val") | scores)
        progress("settings", done, len(settings))
    errors = {setting: point["gibbs_error"] for setting, point in zip(settings, sweep, strict=True)}
    unseen = Bench(task, subject, setup.problem.val.take(fresh))
    certificate = certify(unseen, kept, errors, request.targets.confidence, generator)

    results = header("audit tempering", request.seed) | {
        "task": task.name,
        "labels": task.labels,
        "model": model.name,
        "weights": weights,
        "weight_count": subject.size,
        "draws": draws,
        "evidence_prior_variance": variance,
        "sweep": sweep,
        "controls": _controls(setup, benches),
        "best": {
            structure: _best([point for point in sweep if point["structure"] == structure], variance)
            for structure in subject.curvatures
        },
        "certificate": certificate,
        "verdict": (
            f"With {percent(certificate['confidence'])} confidence, the Gibbs classifier, which draws new weights "
            f"for each row, errs on at most {certificate['error_bound']:.1%} of new inputs like these; "
            f"the plain holdout bound on the model as it is gives {certificate['holdout_bound']:.1%}."
        ),
        "notes": [split.rows.note for split in checked.splits.values()],
        "warnings": setup.warnings,
    }
    end = time.perf_counter()
    results["seconds"] = {"encode": setup.seconds, "fit": end - fit_start, "total": end - start}
    return Result(page, strict(results))


def _certifiable_rows(checked: Checked) -> tuple[torch.Tensor, torch.Tensor]:
    """The val rows that the model is not known to have seen, and the places among them of one from each group."""
    train, val = checked.splits["train"], checked.splits["val"]
    recorded = read_seen(checked.source.models[0].source)
    seen = hashes_of(train.ids(), train.rows.groups) | recorded.trained | recorded.selected
    unseen = torch.from_numpy(np.flatnonzero(~among(seen, val.ids(), val.rows.groups)))
    groups = torch.from_numpy(checked.partition.parts["val"].groups)[unseen]
    rows = independent_rows(len(unseen), groups, checked.request.seed)
    if len(rows) < LEAST_ROWS:
        raise InputError(
            f"A certificate needs at least {LEAST_ROWS} distinct val rows that the model was neither trained nor "
            f"selected on, and there are {len(rows)}. Give fresh rows as --val."
        )
    return unseen, rows


def _controls(setup: Setup, benches: dict[str, Bench]) -> Results:
    """The model as it is, and temperature scaling, which is out of fold on val."""
    scaled, likelihood = cross_fit(Temperature(), setup.problem), setup.problem.likelihood
    controls: Results = {
        "map": benches["val"].score(likelihood.point(setup.problem.val.logits).mean),
        "temperature": benches["val"].score(scaled.out_of_fold.mean),
    }
    if test := benches.get("test"):
        controls["map"]["test"] = test.score(likelihood.point(test.rows.logits).mean)
        controls["temperature"]["test"] = test.score(scaled.fit.predictor.predict(test.rows).mean)
    return controls


def _best(points: list[Results], variance: float) -> Results:
    """One structure's best points on val. Of equals, the coldest wins."""

    def lowest(metric: str, candidates: list[Results]) -> Results:
        return min(candidates, key=lambda point: (point[metric], -point["tempering"]))

    path = [point for point in points if point["prior_variance"] == variance]
    return {metric: lowest(metric, path) for metric in _METRICS} | {
        "nll_prior_only": lowest("nll", [point for point in points if point["tempering"] == 1]),
        "nll_joint": lowest("nll", points),
    }
