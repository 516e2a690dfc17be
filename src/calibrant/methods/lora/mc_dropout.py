"""Monte Carlo dropout (Gal and Ghahramani 2016) on the input of an adapter."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

from torch import Tensor

from calibrant.core.encoded import Encoded, Runner
from calibrant.core.method import Fit, Problem, Tuner
from calibrant.core.settings import check_count, check_number, checked
from calibrant.methods.lora.base import AdapterMethod
from calibrant.methods.lora.noise import fixed_uniform
from calibrant.methods.sharpness import Candidate, Redrawn, tune_sharpness
from calibrant.models.adapters.lora import adapter_layers, adding, by_row
from calibrant.models.running.batching import Batch

_USUAL_RATE = 0.1


@dataclass(frozen=True)
class AdapterDropout(Redrawn, tag="adapter-dropout"):
    """Each draw computes W₀x + sBA(m∘x)/(1 − p). The mask m differs between positions, and not between rows."""

    rate: float
    draws: int
    seed: int

    def outputs(self, rows: Encoded, runner: Runner | None) -> Tensor:
        assert runner is not None and rows.inputs is not None
        with runner.interior(rows.inputs) as inside:
            layers = adapter_layers(inside.module)

            def perturb(draw: int, batch: Batch) -> AbstractContextManager[None]:
                def extra(index: int, x: Tensor) -> Tensor:
                    tokens = by_row(x, len(batch))
                    uniform = fixed_uniform(f"dropout/{self.seed}/{draw}/{index}", tokens.shape[1:], x)
                    change = (uniform >= self.rate).to(x) / (1 - self.rate) - 1
                    return layers[index].update((tokens * change).reshape(x.shape))

                return adding(layers, extra)

            return inside.draws(rows.inputs, [layer.module for layer in layers], self.draws, perturb)


@dataclass(frozen=True, kw_only=True)
class MCDropoutLoRA(AdapterMethod):
    """Average `draws` passes with dropout on the adapter's input alone. The model's own dropout stays off.

    `rate` defaults to the one that the adapter was trained with, or to 0.1 if it had none.
    """

    rate: float | None = checked(None, check_number, below=1)
    draws: int = checked(10, check_count, least=2)

    def prepare(self, problem: Problem) -> Tuner:
        assert problem.runner is not None and problem.val.inputs is not None
        with problem.runner.interior(problem.val.inputs) as inside:
            known = self.rate or max(layer.dropout for layer in adapter_layers(inside.module))
        rate = known or _USUAL_RATE
        added = f"The adapter was trained without dropout, so a rate of {rate} was added."
        predictor = AdapterDropout(problem.likelihood, 1.0, rate, self.draws, problem.seed)
        fit = Fit(predictor, {"rate": rate}, () if known else (added,))
        return tune_sharpness(problem, [Candidate(problem, fit)])
