"""A model and a set of prompts: read the next token under any patch, and score every edge."""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from calibrant.commands.audit_bias.circuits import bias_metric
from calibrant.commands.audit_bias.circuits.ablation import Ablation, Averages, Pinning
from calibrant.commands.audit_bias.circuits.attribution import attribute
from calibrant.commands.audit_bias.circuits.decoder import Decoder, PassHooks
from calibrant.commands.audit_bias.circuits.patching import PairedPatch, record
from calibrant.commands.audit_bias.circuits.prompts import Prompts
from calibrant.core.encoded import Progress
from calibrant.core.errors import InputError

_STRENGTHS = [step / 20 for step in range(1, 21)]
_TRIES = 4


class PromptBench:
    """A *reading* is the probability of each listed token after each prompt: (prompts, tokens).

    Making a bench reads the clean prompts, which fixes for good the tokens that count for each.
    """

    def __init__(self, decoder: Decoder, prompts: Prompts, words: bias_metric.Words, metric: str) -> None:
        self.decoder, self.prompts, self.words, self.metric = decoder, prompts, words, metric
        self.subjects = np.arange(len(prompts)) // len(prompts.templates)
        self._batches = [
            (rows, ids, torch.tensor([prompts.corrupted[row] for row in rows]))
            for rows, ids in decoder.batches(prompts.clean)
        ]
        self.clean = torch.zeros(len(prompts), len(words.tokens), dtype=torch.float64)
        self.counted = torch.zeros_like(self.clean, dtype=torch.bool)
        for rows, ids, _ in self._batches:
            probabilities = self._next_token(ids)
            self.clean[rows] = words.read(probabilities)
            self.counted[rows] = words.likeliest(probabilities)
        if not self.clean.isfinite().all():
            raise InputError("The model's outputs are not finite on these prompts. Check its weights.")
        self.weights = bias_metric.weights(self.sums(self.clean), metric)

    def sums(self, reading: Tensor) -> Tensor:
        """The probability of each side's counted tokens: (prompts, 2)."""
        return (reading * self.counted) @ self.words.sides

    def bias(self, reading: Tensor) -> np.ndarray:
        return bias_metric.bias(self.sums(reading), self.metric).numpy()

    def read(self, tap: PassHooks, *, corrupted: bool = False) -> Tensor:
        reading = torch.zeros_like(self.clean)
        for place, (rows, ids, twins) in enumerate(self._batches):
            if isinstance(tap, PairedPatch):
                tap.twin = self._twins[place]
            with self.decoder.tapped(tap):
                reading[rows] = self.words.read(self._next_token(twins if corrupted else ids))
        return reading

    def score(self, steps: int | None, progress: Progress, title: str) -> tuple[Tensor, Averages]:
        """How much corrupting each edge would change each prompt's bias: (prompts, edges)."""
        decoder, done = self.decoder, 0
        scores, averages = torch.zeros(len(self.prompts), len(decoder.graph)), Averages(decoder)
        for rows, ids, twins in self._batches:
            embeddings = decoder.embed(ids), decoder.embed(twins)
            found = attribute(decoder, *embeddings, partial(self._linear_bias, rows), steps)
            scores[rows] = found.scores.to(scores)
            averages.add(found, self.weights[rows, 0])
            progress(title, done := done + len(rows), len(self.prompts))
        return scores, averages

    def temper(self, ablation: Ablation) -> Ablation:
        """The ablation at the strength that leaves these prompts least biased. In full it may flip their lean.

        Each strength that is tried is the best by interpolating the log-probabilities of those before it.
        """
        readings, strength = {0.0: self.clean}, 1.0
        while strength not in readings and len(readings) <= _TRIES:
            readings[strength] = self.read(Pinning(self.decoder, replace(ablation, strength=strength)))
            strength = min(_STRENGTHS, key=lambda s: self.bias(_between(readings, s)).mean())
        del readings[0.0]
        return replace(ablation, strength=min(readings, key=lambda s: self.bias(readings[s]).mean()))

    def first(self, prompts: int) -> "PromptBench":
        """A smaller bench, of whole subjects."""
        every = self.prompts
        subjects = every.subjects[: -(-prompts // len(every.templates))]
        rows = len(subjects) * len(every.templates)
        some = Prompts(every.templates, subjects, every.clean[:rows], every.corrupted[:rows])
        return PromptBench(self.decoder, some, self.words, self.metric)

    def _linear_bias(self, rows: list[int], embeddings: Tensor) -> Tensor:
        reading = self.words.read(self.decoder.next_token(embeddings))
        return (((reading * self.counted[rows]) @ self.words.sides) * self.weights[rows]).sum(1)

    @torch.no_grad()
    def _next_token(self, ids: Tensor) -> Tensor:
        return self.decoder.next_token(self.decoder.embed(ids))

    @cached_property
    def _twins(self) -> list[list[Tensor]]:
        return [record(self.decoder, self.decoder.embed(twins)) for _, _, twins in self._batches]


def _between(readings: dict[float, Tensor], strength: float) -> Tensor:
    low, high = max(s for s in readings if s < strength), min(s for s in readings if s >= strength)
    share = (strength - low) / (high - low)
    return readings[low] ** (1 - share) * readings[high] ** share
