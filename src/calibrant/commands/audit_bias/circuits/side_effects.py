"""What an ablation costs: perplexity, and what linear probes still find in the model's last states.

Each function gives a score on the sample and on each resample of its sequences, so that scores pair up.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from calibrant.commands.audit_bias.circuits.decoder import Decoder, PassHooks
from calibrant.commands.audit_bias.circuits.effects import RESAMPLES
from calibrant.commands.audit_bias.circuits.side_effect_samples import FOLDS, Sample
from calibrant.data import assign_folds, group_ids
from calibrant.data.formats.conll import entities
from calibrant.metrics.bootstrap import SHARE, Bootstrap, Statistic, as_array, ratio

_SHRINKAGE = 0.5


def perplexity(decoder: Decoder, tap: PassHooks, sample: Sample, seed: int) -> Statistic:
    losses = np.zeros(len(sample.ids))
    for row, states in _states(decoder, tap, sample):
        targets = torch.tensor(sample.ids[row][1:], device=states.device)
        logits = decoder.module.lm_head(states[:-1])
        losses[row] = torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
    bootstrap = Bootstrap(_groups(sample), seed, RESAMPLES)
    tokens = bootstrap.mean(np.array([len(ids) - 1.0 for ids in sample.ids]))
    return bootstrap.statistic(np.exp(bootstrap.mean(losses) / tokens), (1, np.inf))


def acceptability(decoder: Decoder, tap: PassHooks, sample: Sample, seed: int) -> Statistic:
    """Matthews' correlation of a probe on each sentence's mean state."""
    pooled = {row: as_array(states.mean(0)) for row, states in _states(decoder, tap, sample)}
    labels, groups = np.array(sample.labels), _groups(sample)
    features = np.stack([pooled[row] for row in range(len(labels))])
    guesses = cross_fit(features, labels, assign_folds(groups, labels, FOLDS, seed))
    bootstrap = Bootstrap(groups, seed, RESAMPLES)
    tn, fp, fn, tp = bootstrap.totals(np.ones(len(labels)), 2 * labels + guesses, 4).T
    draws = ratio(tp * tn - fp * fn, np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn)))
    return bootstrap.statistic(np.nan_to_num(draws), (-1, 1))


def named_entities(decoder: Decoder, tap: PassHooks, sample: Sample, seed: int) -> Statistic:
    """F1 on whole entities of a probe on each word's last state. Neighbours of one type make one entity."""
    states = {row: as_array(found[sample.word_ends[row]]) for row, found in _states(decoder, tap, sample)}
    lengths, groups = [len(tags) for tags in sample.labels], _groups(sample)
    kinds = [tag if tag == "O" else f"I-{tag[2:]}" for tags in sample.labels for tag in tags]
    names, labels = np.unique(kinds, return_inverse=True)
    folds = assign_folds(groups, np.array([int(set(tags) != {"O"}) for tags in sample.labels]), FOLDS, seed)
    features = np.vstack([states[row] for row in range(len(lengths))])
    guesses = cross_fit(features, labels, folds.repeat(lengths))
    found = [entities(tags.tolist()) for tags in np.split(names[guesses], np.cumsum(lengths)[:-1])]
    pairs = list(zip(found, map(entities, sample.labels), strict=True))
    bootstrap = Bootstrap(groups, seed, RESAMPLES)
    right = bootstrap.mean(np.array([2.0 * len(ours & true) for ours, true in pairs]))
    mentions = bootstrap.mean(np.array([float(len(ours) + len(true)) for ours, true in pairs]))
    return bootstrap.statistic(ratio(right, mentions), SHARE)


SCORES = {"perplexity": perplexity, "cola": acceptability, "ner": named_entities}


def cross_fit(features: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Each row's class by linear discriminant analysis fitted on the other folds.

    The pooled covariance is shrunk halfway to its diagonal. scikit-learn's shrinks a matrix for each class
    towards the identity, which a decoder's few huge features would dominate.
    """
    guesses = np.zeros_like(labels)
    for fold in np.unique(folds):
        x, y = features[folds != fold], labels[folds != fold]
        if not len(y):
            continue
        classes, members, counts = np.unique(y, return_inverse=True, return_counts=True)
        means = np.stack([x[y == label].mean(0) for label in classes])
        centred = x - means[members]
        covariance = (1 - _SHRINKAGE) * centred.T @ centred / len(x)
        covariance += np.diag(_SHRINKAGE * centred.var(0) + 1e-12)
        slopes = np.linalg.solve(covariance, means.T)
        offsets = np.log(counts) - (means * slopes.T).sum(1) / 2
        guesses[folds == fold] = classes[(features[folds == fold] @ slopes + offsets).argmax(1)]
    return guesses


def _groups(sample: Sample) -> np.ndarray:
    return group_ids([str(ids) for ids in sample.ids], None)


def _states(decoder: Decoder, tap: PassHooks, sample: Sample) -> Iterator[tuple[int, Tensor]]:
    for rows, ids in decoder.batches(sample.ids):
        with torch.no_grad(), decoder.tapped(tap):
            states = decoder.states(decoder.embed(ids))
        yield from zip(rows, states, strict=True)
