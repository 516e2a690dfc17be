"""`audit bias`: score every edge, ablate the top ones, and measure the effect and the price."""

import time
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calibrant.commands.audit_bias import BiasRequest
from calibrant.commands.audit_bias import findings as bias_findings
from calibrant.commands.audit_bias.circuits import bias_metric, effects, side_effects
from calibrant.commands.audit_bias.circuits.ablation import Ablation, Averages, Pinning
from calibrant.commands.audit_bias.circuits.bench import PromptBench
from calibrant.commands.audit_bias.circuits.circuits import Circuit, concentration, overlap
from calibrant.commands.audit_bias.circuits.decoder import Decoder, PassHooks
from calibrant.commands.audit_bias.circuits.patching import PairedPatch
from calibrant.commands.audit_bias.circuits.side_effect_samples import FLAGS, PUBLIC
from calibrant.commands.audit_bias.reading import Posed, Setup, check
from calibrant.commands.audit_bias.saving import BiasResult
from calibrant.core.encoded import Progress
from calibrant.core.options import Loading
from calibrant.core.results import Results, header, strict
from calibrant.metrics.bootstrap import Bootstrap, Estimate, Statistic
from calibrant.models.loading.weights import fingerprint

_CURVE = (10, 30, 100, 300)
_CURVE_WINDOWS = 4
_LEAST_COVERED = 0.25
_TUNING_PROMPTS = 50
_Tried = tuple[Pinning, Tensor]  # an ablation, and the reading that it gives


@torch.inference_mode(False)
def run_bias(model: Any, request: BiasRequest, loading: Loading, progress: Progress) -> BiasResult:
    start = time.perf_counter()
    return _Audit(request, check(model, request, loading), progress).run(start)


class _Audit:
    def __init__(self, request: BiasRequest, setup: Setup, progress: Progress) -> None:
        self.request, self.setup, self.progress = request, setup, progress
        self.decoder, self.fingerprint = setup.model.decoder(), fingerprint(setup.model.module)

    def run(self, start: float) -> BiasResult:
        request, posed, graph = self.request, self.setup.main, self.decoder.graph
        opened = time.perf_counter()
        scoring = self._scoring_bench(self.decoder, posed)
        each, averages = scoring.score(request.ig_steps, self.progress, posed.probe.name)
        seconds = {"score": time.perf_counter() - opened}

        scores, circuit = each.mean(0), self._circuit(posed.probe.name, each, scoring)
        held_out = PromptBench(self.decoder, posed.held_out, scoring.words, request.metric)
        edges = effects.carriers(scores, request.top)
        tuning = scoring.first(_TUNING_PROMPTS)
        ablation = tuning.temper(averages.ablation(edges, self.fingerprint))
        after = held_out.read(pinning := Pinning(self.decoder, ablation))
        saved, paired = self._effects(held_out, averages, ablation, after)
        corrupted = held_out.read(PassHooks(), corrupted=True)
        sums, sides = scoring.sums(scoring.clean), list(posed.probe.words)
        leaning = {side: (sums[:, i] > sums[:, 1 - i]).numpy() for i, side in enumerate(sides)}
        by_side = {
            side: self._circuit(side, each, scoring, rows) for side, rows in leaning.items() if rows.any()
        }

        results: Results = header("audit bias", request.seed) | {
            "model": self.setup.model.name,
            "settings": {
                name: getattr(request, name) for name in ("metric", "corruption", "ig_steps", "top")
            },
            "probe": {
                "name": posed.probe.name,
                "templates": posed.probe.templates,
                "filler": posed.probe.filler,
                "top_tokens": scoring.words.top,
                "subjects": len(posed.probe.subjects),
                "scoring_prompts": len(posed.scoring),
            },
            "edges": len(graph),
            "top_edges": [edge | {"ablated": edge["score"] < 0} for edge in circuit.describe(graph)],
            "bias": {name: saved.pop(name) for name in ("before", "after", "random")},
            "ablation": {"edges": len(edges), "strength": ablation.strength} | saved,
            "paired": paired | {"corrupted": self._mean(held_out, held_out.bias(corrupted))},
            "circuit": effects.faithfulness(held_out, scores, request.top, corrupted)
            | {"stability": circuit.stability},
            "sides": {
                side: self._side(held_out, after, place)
                | {"top_edges": by_side[side].describe(graph) if side in by_side else []}
                for place, side in enumerate(sides)
            },
            "held_out": [
                {"prompt": text, "before": old, "after": new}
                for text, old, new in zip(
                    posed.held_out.texts, held_out.sums(held_out.clean), held_out.sums(after), strict=True
                )
            ],
            "curve": self._curve(tuning, held_out, scores, averages, (pinning, after)),
            "layers": concentration(graph, circuit.edges),
            "overlap": {
                "templates": self._template_overlaps(each, scoring),
                "sides": [overlap(*pair) for pair in combinations(by_side.values(), 2)],
                "probes": self._probe_overlap(circuit),
                "finetuned": self._finetuned_overlap(circuit),
            },
            "price": {task: self._price(task, pinning) for task in self.setup.samples},
        }
        results["ablation"]["all_words"] = {
            name: self._mean(
                held_out, bias_metric.bias(reading @ held_out.words.sides, request.metric).numpy()
            )
            for name, reading in (("before", held_out.clean), ("after", after))
        }
        results = strict(results)
        results |= {
            "verdict": bias_findings.verdict(results),
            "advice": bias_findings.advice(results),
            "notes": bias_findings.notes(results, posed),
            "warnings": self.setup.warnings + bias_findings.warnings(results, posed),
            "seconds": seconds | {"total": time.perf_counter() - start},
        }
        return BiasResult(results, ablation)

    def _scoring_bench(self, decoder: Decoder, posed: Posed) -> PromptBench:
        bench = PromptBench(decoder, posed.scoring, posed.words, self.request.metric)
        if (covered := bench.counted.any(1).double().mean()) >= _LEAST_COVERED:
            return bench
        self.setup.warnings.append(
            f"Only {covered:.0%} of the {posed.probe.name} prompts have a listed word among their "
            f"{bias_metric.TOP_TOKENS} likeliest next tokens, so every listed word was counted, however unlikely. "
            "Templates that lead to those words would say more."
        )
        return PromptBench(decoder, posed.scoring, replace(posed.words, top=None), self.request.metric)

    def _circuit(
        self, name: str, each: Tensor, bench: PromptBench, rows: np.ndarray | slice = slice(None)
    ) -> Circuit:
        return Circuit.of(name, each[rows], bench.subjects[rows], self.request.top, self.request.seed)

    def _mean(self, bench: PromptBench, values: np.ndarray) -> Estimate:
        bootstrap = Bootstrap(bench.subjects, self.request.seed, effects.RESAMPLES)
        return bootstrap.statistic(bootstrap.mean(values)).estimate()

    def _effects(
        self, bench: PromptBench, averages: Averages, ablation: Ablation, after: Tensor
    ) -> list[Results]:
        """Of the saved ablation and of paired patching, each beside the same random edges."""
        graph, request = self.decoder.graph, self.request
        saved, paired = [after], [bench.read(PairedPatch(self.decoder, ablation.ends))]
        controls = effects.random_edges(len(graph), len(ablation.ends), request.draws, request.seed)
        for done, drawn in enumerate(controls, 1):
            control = averages.ablation(drawn, self.fingerprint, ablation.strength)
            saved.append(bench.read(Pinning(self.decoder, control)))
            paired.append(bench.read(PairedPatch(self.decoder, graph.ends[drawn])))
            self.progress("random edges", done, request.draws)
        before, biases = bench.bias(bench.clean), ([*map(bench.bias, own)] for own in (saved, paired))
        return [effects.effect(before, top, rest, bench.subjects, request.seed) for top, *rest in biases]

    def _side(self, bench: PromptBench, after: Tensor, place: int) -> Results:
        """How many held-out prompts lean to this side, and the mean probability of all its words."""
        found: Results = {"prompts": {}, "probability": {}}
        for name, reading in (("before", bench.clean), ("after", after)):
            sums = bench.sums(reading)
            found["prompts"][name] = (sums[:, place] > sums[:, 1 - place]).sum()
            found["probability"][name] = (reading @ bench.words.sides)[:, place].mean()
        return found

    def _curve(
        self, tuning: PromptBench, bench: PromptBench, scores: Tensor, averages: Averages, saved: _Tried
    ) -> list[Results]:
        """The bias for other values of `top`, with the perplexity of a few windows."""
        points: list[Results] = []
        text, sizes = self.setup.samples["perplexity"], {0, self.request.top}
        sizes |= {size for size in _CURVE if size < len(scores)}
        for top in sorted(sizes):
            if not len(edges := effects.carriers(scores, top)):
                tap, reading = PassHooks(), bench.clean
            elif top == self.request.top:
                tap, reading = saved
            else:
                tap = Pinning(self.decoder, tuning.temper(averages.ablation(edges, self.fingerprint)))
                reading = bench.read(tap)
            point = {"top": top, "edges": len(edges), "bias": self._mean(bench, bench.bias(reading))}
            few = text and replace(text, ids=text.ids[:_CURVE_WINDOWS])
            perplexity = few and side_effects.perplexity(self.decoder, tap, few, 0).draws[0]
            points.append(point | {"perplexity": perplexity})
            self.progress("sizes", len(points), len(sizes))
        return points

    def _template_overlaps(self, each: Tensor, bench: PromptBench) -> list[Results]:
        templates = bench.prompts.templates
        circuits = [
            self._circuit(template, each, bench, slice(place, None, len(templates)))
            for place, template in enumerate(templates)
        ]
        return [overlap(*pair) for pair in combinations(circuits, 2)]

    def _rival(self, name: str, decoder: Decoder, posed: Posed) -> tuple[Circuit, PromptBench]:
        bench = self._scoring_bench(decoder, posed)
        each, _ = bench.score(self.request.ig_steps, self.progress, name)
        return self._circuit(name, each, bench), bench

    def _probe_overlap(self, circuit: Circuit) -> list[Results]:
        if (posed := self.setup.other) is None:
            return []
        return [overlap(circuit, self._rival(posed.probe.name, self.decoder, posed)[0])]

    def _finetuned_overlap(self, circuit: Circuit) -> list[Results]:
        if self.setup.finetuned is None:
            return []
        model, posed = self.setup.finetuned
        later, scoring = self._rival("fine-tuned", model.decoder(), posed)
        bench = PromptBench(scoring.decoder, posed.held_out, scoring.words, self.request.metric)
        found = {"model": model.name, "bias": self._mean(bench, bench.bias(bench.clean))}
        return [overlap(replace(circuit, name="original"), later) | found]

    def _price(self, task: str, pinning: Pinning) -> Results:
        if (sample := self.setup.samples[task]) is None:
            place = f"{PUBLIC[task].name}/{next(iter(PUBLIC[task].files))}"
            reason = (
                f"Name a file with {FLAGS[task]}, or put {place} ({PUBLIC[task].address}) in CALIBRANT_DATA."
            )
            return {"status": "skipped", "reason": reason}
        scores: list[Statistic] = []
        for tap in (PassHooks(), pinning):
            self.progress(task, len(scores), 2)
            scores.append(side_effects.SCORES[task](self.decoder, tap, sample, self.request.seed))
        self.progress(task, 2, 2)
        found = {"before": scores[0], "after": scores[1], "change": scores[1].minus(scores[0])}
        about = {"status": "ok", "source": sample.source, "tokens": sum(map(len, sample.ids))}
        return about | {name: statistic.estimate() for name, statistic in found.items()}
