"""`fuse`: fit one classifier to cheap and gold labels, score it beside two baselines, and advise."""

import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from calibrant import metrics
from calibrant.commands.fuse.advice import advise
from calibrant.commands.fuse.findings import SUMMARIES, ClassScorer, described, effect, verdict
from calibrant.core.encoded import Progress
from calibrant.core.errors import InputError, unknown_name
from calibrant.core.prediction import Prediction
from calibrant.core.privacy import FEWEST_ROWS
from calibrant.core.results import Results, header, strict
from calibrant.core.task import Task
from calibrant.data import assign_folds, group_ids, overlap_warnings
from calibrant.data.cells import listed
from calibrant.decisions.drift.rule import Drift
from calibrant.engine.splitting import FOLDS
from calibrant.methods.fusion.classifier import Classifier, class_indicators
from calibrant.methods.fusion.fitting import FUSED, GOLD_ONLY, METHODS, POOLED, Fusion
from calibrant.methods.fusion.kernel import Labelled
from calibrant.models.provenance import among, hashes_of, read_seen
from calibrant.serving.fusion import DeployedFusion, as_items, class_frame
from calibrant.sources.features.items import item_ids
from calibrant.sources.features.reading import Featuriser, FuseRequest, read_splits
from calibrant.sources.features.scaling import Scaling
from calibrant.sources.reading import Split
from calibrant.storage.fuse import FusionPackage

_LEAST_GOLD, _FEW_GOLD = 5, 30


@dataclass(frozen=True)
class Fused:
    """The fitted classifiers, and their predictions on `split`: test, or val for the gold rows out of fold."""

    featuriser: Featuriser
    scaling: Scaling
    usual: Tensor
    likeness: float
    classifiers: dict[str, Classifier]
    split: str
    predictions: dict[str, Prediction]

    @property
    def fitted(self) -> Iterable[str]:
        return self.classifiers

    def deployed(self, name: str) -> DeployedFusion:
        source, classifier = self.featuriser, self.classifiers[name]
        package = FusionPackage(
            source.task,
            name,
            self.scaling,
            classifier,
            self.usual,
            source.prefer,
            source.names,
            (),
            self.likeness,
        )
        return DeployedFusion(package, source.model)

    def frame(self, name: str, split: str) -> pd.DataFrame:
        if name not in self.predictions:
            raise unknown_name("method", name, self.predictions)
        if split != self.split:
            raise unknown_name("split", split, [self.split])
        return class_frame(self.featuriser.task, self.predictions[name])


@torch.inference_mode(False)
def run_fuse(request: FuseRequest, progress: Progress) -> tuple[Results, Fused]:
    start, seed = time.perf_counter(), request.seed
    featuriser, splits, warnings = read_splits(request)
    task, ids = featuriser.task, dict(zip(splits, item_ids(list(splits.values())), strict=True))
    targets, gold, groups = _stacked(task, splits, ids)
    warnings += _check_gold(task, targets[gold], groups[gold])
    warnings += _cheap_warnings(targets[gold], targets[~gold], ids) + _leaks(splits, ids)
    fresh, flattered = _fresh(featuriser, splits.get("test", splits["gold"]))
    warnings += flattered
    features, costs, about = {}, {}, {}
    for name, split in splits.items():
        features[name], costs[name] = featuriser.features(split, progress=progress)
        about[name] = described(split, costs[name].truncated)
        warnings += [*split.rows.warnings, *featuriser.truncation_warning(name, costs[name].truncated)]
    encoded = time.perf_counter()
    stacked = torch.cat([features.pop("gold"), features.pop("cheap")])
    scaling = Scaling.of(stacked, seed)
    if scaling.scale.isinf().all():
        raise InputError(
            "Nearly every gold and cheap row has the same features, so there is nothing to learn from."
        )
    rows = Labelled(scaling(stacked), targets, gold, groups)
    items = torch.from_numpy(group_ids([*ids["gold"], *ids["cheap"]], None))
    fusion, fitted, classifiers, methods = Fusion(rows, seed, items), {}, {}, {}
    for done, name in enumerate(METHODS):
        progress("fitting", done, len(METHODS))
        began = time.perf_counter()
        fitted[name] = fusion.fit(name)
        classifiers[name] = fusion.student(name, fitted[name])
        methods[name] = _entry(name, fusion, fitted[name]) | {
            "fit_seconds": time.perf_counter() - began,
            "passes": int(featuriser.model is not None),
        }
    progress("fitting", len(METHODS), len(METHODS))
    if rare := [
        label for label, common in zip(task.labels, fusion.common(request.select), strict=True) if not common
    ]:
        warnings.append(
            f"{request.select} has fewer than {FEWEST_ROWS} items to learn {listed(rare, 5)} from. So that the "
            "predictor gives none of them away, it ignores the features for those labels. Add rows."
        )

    if "test" in splits:
        scored, judged, predictions = "test", splits["test"], {}
        for name, classifier in classifiers.items():
            began = time.perf_counter()
            predictions[name] = classifier.predict(scaling(features["test"]))
            methods[name]["predict_seconds"] = costs["test"].seconds + time.perf_counter() - began
        related = torch.from_numpy(group_ids(ids["test"], judged.rows.groups))
    else:
        scored, judged, related = "val", splits["gold"], groups[gold]
        predictions = _cross_validate(fusion, seed, progress)
    truth = torch.tensor(judged.rows.targets)[fresh]
    counted = {name: prediction.take(fresh) for name, prediction in predictions.items()}
    scorer = ClassScorer(task, truth, groups=related[fresh], seed=seed)
    scores = {name: scorer.score(prediction) for name, prediction in counted.items()}
    for name, found in scores.items():
        methods[name]["metrics"] = {scored: found.estimates}
    methods[FUSED]["versus"] = {
        name: {scored: scores[FUSED].minus(scores[name])} for name in (GOLD_ONLY, POOLED)
    }
    methods[POOLED]["versus"] = {GOLD_ONLY: {scored: scores[POOLED].minus(scores[GOLD_ONLY])}}
    about[judged.name]["base_rate_nll"] = scorer.base_rate_nll
    results: Results = header("fuse", seed) | {
        "task": task.kind,
        "labels": task.labels,
        "model": None if featuriser.model is None else featuriser.model.name,
        "features": featuriser.names,
        "selected": request.select,
        "splits": about,
        "methods": methods,
        "reliability": {
            scored: {name: metrics.reliability(task, p, truth, related[fresh]) for name, p in counted.items()}
        },
        **advise(request, task, fusion, items, splits["cheap"], fitted[FUSED], classifiers[request.select]),
        "warnings": warnings + scorer.base_rate_warning(request.select, scores[request.select].estimates),
    }
    results["trust"]["effect"] = effect(methods, scored)
    results["verdict"] = verdict(results, scored)
    results["encoded_rows"] = sum(cost.computed for cost in costs.values())
    now = time.perf_counter()
    results["seconds"] = {"encode": encoded - start, "fit": now - encoded, "total": now - start}
    drift = Drift.of(task, as_items(rows.x, groups), seed)
    usual, likeness = drift.usual["distance"], drift.likeness
    return strict(results), Fused(featuriser, scaling, usual, likeness, classifiers, scored, predictions)


def _stacked(
    task: Task, splits: dict[str, Split], ids: dict[str, list[str]]
) -> tuple[Tensor, Tensor, Tensor]:
    """The targets, fidelity and group of the gold rows and then the cheap ones."""
    parts = splits["gold"], splits["cheap"]
    targets = torch.cat([torch.tensor(part.rows.targets) for part in parts])
    if task.kind == "multiclass":
        targets = torch.nn.functional.one_hot(targets, task.width)
    names = [name for part in parts for name in part.rows.groups or [""] * len(part)]
    groups = torch.from_numpy(group_ids([*ids["gold"], *ids["cheap"]], names))
    return targets.double(), torch.arange(len(targets)) < len(parts[0]), groups


def _check_gold(task: Task, targets: Tensor, groups: Tensor) -> list[str]:
    distinct, counts = len(groups.unique()), class_indicators(targets).sum(0)
    if distinct < _LEAST_GOLD or (counts > 0).sum() < 2:
        raise InputError(
            f"The gold rows hold {distinct:,} distinct inputs or groups and {int((counts > 0).sum())} of the "
            f"classes. fuse needs at least {_LEAST_GOLD} and 2; 50 or more rows are a good start."
        )
    warnings = []
    if distinct < _FEW_GOLD:
        warnings.append(
            f"With only {distinct} distinct gold rows or groups, the scores and advice are rough."
        )
    if rare := [label for label, count in zip(task.labels, counts, strict=True) if count < 2]:
        warnings.append(f"Fewer than 2 gold rows have the label {listed(rare, 5)}. Add some, to check it.")
    return warnings


def _cheap_warnings(gold: Tensor, cheap: Tensor, ids: dict[str, list[str]]) -> list[str]:
    """Signs, in the two sources' targets, that the wrong file was given."""
    if ids["gold"] == ids["cheap"] and torch.equal(gold, cheap):
        return [
            "The gold and cheap rows are the same, labels and all, so each label counts twice. Check --cheap."
        ]
    warnings = []
    if len(gold) > len(cheap):
        warnings.append(
            f"There are more gold rows than cheap ones ({len(gold):,} against {len(cheap):,}). Check that --gold "
            "and --cheap are not swapped."
        )
    if (cheap == cheap[0]).all():
        warnings.append(
            "Every cheap row has the same label, so they teach nothing. Check that file's labels."
        )
    return warnings


def _leaks(splits: dict[str, Split], ids: dict[str, list[str]]) -> list[str]:
    """Ways in which the scored rows are not new. Cross-validation keeps relatives apart by itself."""
    name, warnings = "test" if "test" in splits else "gold", []
    groups = splits[name].rows.groups
    for other in ("gold", "cheap") if name == "test" else ():
        warnings += overlap_warnings({other: ids[other], "test": ids["test"]})
        if groups and (count := among(hashes_of((), splits[other].rows.groups), ids["test"], groups).sum()):
            warnings.append(
                f"{count:,} test rows share a group with {other} rows, which can flatter the results."
            )
    return warnings


def _fresh(featuriser: Featuriser, judged: Split) -> tuple[Tensor, list[str]]:
    """The rows to score, which are those that the model was not trained on, and the warnings about the rest."""
    known = read_seen(None if featuriser.model is None else featuriser.model.source).trained
    ids, name, warnings = judged.ids(), judged.name, []
    if (trained := among(known, ids, None)).all():
        raise InputError(
            f"The model was trained on every {name} row, so they would only flatter it. Give other rows as --test."
        )
    if trained.any():
        warnings.append(
            f"Left out of the scores: {trained.sum():,} {name} rows, on which the model was trained."
        )
    if count := (among(known, ids, judged.rows.groups) & ~trained).sum():
        warnings.append(
            f"{count:,} {name} rows share a group with rows that the model was trained on, which can flatter it."
        )
    return torch.from_numpy(np.flatnonzero(~trained)), warnings


def _entry(name: str, fusion: Fusion, classifier: Classifier) -> Results:
    kernel = asdict(classifier.posterior.kernel)
    tuned = {key: value for key, value in kernel.items() if not key.endswith("offset")}
    if name != FUSED:
        tuned = {key: kernel[f"cheap_{key}"] for key in ("variance", "length")}
    found = {"inference": "exact" if fusion.is_exact(name) else "low-rank", "sharpness": classifier.sharpness}
    return {
        "status": "ok",
        "reason": None,
        "method": name,
        "summary": SUMMARIES[name],
        "settings": {},
        "predict_seconds": None,
        "diagnostics": found | tuned,
    }


def _cross_validate(fusion: Fusion, seed: int, progress: Progress) -> dict[str, Prediction]:
    """Each gold row is predicted by a fit, tuning included, that saw no label of it or of its relatives."""
    gold = fusion.rows.take(fusion.rows.gold)
    folds = assign_folds(gold.groups.numpy(), class_indicators(gold.y).argmax(1).numpy(), FOLDS, seed)
    held_out = [torch.from_numpy(np.flatnonzero(folds == fold)) for fold in np.unique(folds)]
    pieces: dict[str, list[Prediction]] = {name: [] for name in METHODS}
    for done, rows in enumerate(held_out):
        progress("cross-validating", done, len(held_out))
        for name in METHODS:
            pieces[name].append(fusion.student(name, fusion.fit(name, rows), rows).predict(gold.x[rows]))
    order = torch.cat(held_out).argsort()
    return {name: Prediction.concat(parts).take(order) for name, parts in pieces.items()}
