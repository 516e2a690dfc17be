"""A pass in stages. After each, a gate lets rows leave, and the rest are batched afresh so that batches stay full."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from calibrant.core.encoded import Inputs
from calibrant.core.exits import Gate
from calibrant.core.memory import in_halves
from calibrant.models.internals.anatomy import LAYER, LOGITS, check_finite
from calibrant.models.internals.cut import Cut, Stage, depth_of
from calibrant.models.running.batching import Batchable, TokenRows
from calibrant.models.running.network import Network
from calibrant.models.running.workers import side_by_side, worker_count

_VALUES_KEPT = 2**26  # of the states that wait between two stages

Output = tuple[dict[str, Tensor], Tensor | None]


def stages(exits: Sequence[str], layers: Sequence[str]) -> list[Stage]:
    """One up to each exit, and one to the end."""
    found, start, left = [], 0, list(layers)
    for stop in (*map(depth_of, exits), None):
        within = tuple(name for name in left if stop is None or (depth_of(name) or 0) <= stop)
        found.append(Stage(start, stop, within))
        start, left = stop or 0, left[len(within) :]
    return found


class StagedPass:
    """Fills `into`, which has a row for each of `inputs`, and `first` is their first's index for the gate."""

    def __init__(
        self, network: Network, inputs: Inputs, first: int, into: Mapping[str, Tensor], gate: Gate, what: str
    ) -> None:
        self._network, self._inputs, self._first, self._into, self._gate = network, inputs, first, into, gate
        self._what = what
        self.rows = network.rows(inputs, first)
        self.plan = list(self.rows.plan(network.budget))

    def run(self, cuts: Sequence[Cut], batches: Sequence[list[int]]) -> None:
        """The rows of these batches of the `plan`. Each of `cuts` can serve a thread."""
        layers = [name.removeprefix(LAYER) for name in self._into if name.startswith(LAYER)]
        if len(self._inputs) == len(batches) == 1:
            self._alone(cuts[0], layers)
            return
        steps = list(zip(stages(self._gate.layers, layers), (*self._gate.layers, None), strict=True))
        for alive in self._windows(batches, self._into[LAYER + layers[0]].shape[1]):
            index = torch.tensor(alive)
            for part in self._into.values():
                part[index] = torch.nan
            kept: list[Tensor] = []
            for stage, layer in steps:
                onward = self._stage(cuts, stage, alive, kept)
                if layer is None:
                    break
                index = torch.tensor(alive)
                leaves = self._gate.leaves(layer, index + self._first, self._into[LAYER + layer][index])
                stays = [place for place, gone in enumerate(leaves.tolist()) if not gone]
                if not stays:
                    break
                alive, kept = [alive[p] for p in stays], [onward[p] for p in stays] if onward else []

    def _alone(self, cut: Cut, layers: Sequence[str]) -> None:
        """A lone row has no batch to refill, so it is spared the start of a pass for each stage."""
        network, exits, index = self._network, self._gate.layers, torch.tensor([self._first])

        def leaves(layer: str, state: Tensor) -> bool:
            return layer in exits and bool(self._gate.leaves(layer, index, state.cpu()))

        parts = cut.run_until(network.place(self.rows.batch([0])), layers, leaves)
        for name, part in parts.items():
            check_finite(part, [self._first], self._what, "logits" if name == LOGITS else "hidden states")
        for name, part in self._into.items():
            part[:] = parts.get(name, torch.nan)

    def _windows(self, batches: Sequence[list[int]], width: int) -> Iterator[list[int]]:
        count = max(1, _VALUES_KEPT // (self._network.budget * width))
        for start in range(0, len(batches), count):
            yield [row for batch in batches[start : start + count] for row in batch]

    def _some(self, chosen: list[int]) -> Batchable:
        if not isinstance(self.rows, TokenRows):
            return self._network.rows(self._inputs.take(chosen))
        return replace(self.rows, columns={k: [c[r] for r in chosen] for k, c in self.rows.columns.items()})

    def _stage(self, cuts: Sequence[Cut], stage: Stage, alive: list[int], kept: list[Tensor]) -> list[Tensor]:
        """Each row's input to the next stage. The embeddings cost less to make again than to keep."""
        network, rows = self._network, self._some(alive)
        plan, onward = list(rows.plan(network.budget)), dict[int, Tensor]()

        def run(cut: Cut, chosen: list[int]) -> list[tuple[Sequence[int], Output]]:
            def attempt(some: Sequence[int]) -> tuple[Sequence[int], Output]:
                given = [kept[place] for place in some] if kept else ()
                return some, cut.run(network.place(rows.batch(some)), stage, given)

            return in_halves(attempt, chosen)

        workers = [partial(run, cut) for cut in cuts[: worker_count(len(plan))]]
        with side_by_side(workers, plan) as results:
            for chosen, (parts, states) in (piece for pieces in results for piece in pieces):
                places = [alive[place] for place in chosen]
                index = torch.tensor(places)
                for name, part in parts.items():
                    kind = "logits" if name == LOGITS else "hidden states"
                    check_finite(part, [self._first + row for row in places], self._what, kind)
                    self._into[name][index] = part.cpu().to(network.output_dtype)
                if states is not None and stage.stop:
                    onward.update(zip(chosen, states.unbind(), strict=True))
        return [onward[place] for place in range(len(onward))]
