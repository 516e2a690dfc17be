"""The inside of a model, for methods that perturb or differentiate its layers."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from calibrant.core.encoded import Inputs
from calibrant.models.cache import spans
from calibrant.models.internals.anatomy import check_finite
from calibrant.models.running.batching import Batch
from calibrant.models.running.network import Network


@dataclass(frozen=True)
class Interior:
    """Made by `Model.interior`, and valid only inside its `with` block.

    Hooks go on `module`, a private copy. Its weights share memory with the user's, so they are never written.
    `narrow` takes the task's columns of the model's outputs.
    """

    network: Network
    narrow: Callable[[Tensor], Tensor] = lambda logits: logits

    @property
    def module(self) -> nn.Module:
        return self.network.module

    def batches(self, inputs: Inputs, budget: int | None = None) -> Iterator[tuple[Tensor, Batch]]:
        """Each batch's row indices, and the batch on the model's device. `budget` is in tokens."""
        for span in spans(len(inputs)):
            rows = self.network.rows(inputs.take(span), span.start)
            for chosen in rows.plan(budget or self.network.budget):
                yield torch.tensor(chosen) + span.start, self.network.place(rows.batch(chosen))

    def logits(self, batch: Batch, *, differentiable: bool = False) -> Tensor:
        """(rows, width) on the model's device, in float32 or better."""
        fresh = self.network.place(batch)  # the model may overwrite its arguments
        with torch.set_grad_enabled(differentiable):
            logits = self.network.logits(fresh, differentiable=differentiable)
            return self.narrow(logits.to(self.network.output_dtype))

    @contextmanager
    def repeating(self, batch: Batch, uncertain: Collection[nn.Module]) -> Iterator[Callable[[], Tensor]]:
        """A function for the batch's logits. What precedes the first `uncertain` module runs only once."""
        tape = _Tape()
        with ExitStack() as stack:
            for module in uncertain:
                stack.enter_context(module.register_forward_pre_hook(tape.stop, prepend=True))
            for module in dict.fromkeys(_certain_parts(self.module, set(uncertain))):
                stack.enter_context(replacing_forward(module, partial(tape.call, module.forward)))

            def run() -> Tensor:
                tape.rewind()
                return self.logits(batch)

            yield run

    def draws(
        self,
        inputs: Inputs,
        uncertain: Collection[nn.Module],
        count: int,
        perturb: Callable[[int, Batch], AbstractContextManager[Any]],
    ) -> Tensor:
        """(count, rows, width) logits on the CPU. `perturb(draw, batch)` hooks the `uncertain` modules."""
        order, parts = [], []
        for index, batch in self.batches(inputs):
            drawn = []
            with self.repeating(batch, uncertain) as run:
                for draw in range(count):
                    with perturb(draw, batch):
                        drawn.append(run().cpu())
            order.append(index)
            parts.append(torch.stack(drawn))
        logits = torch.cat(parts, 1)[:, torch.cat(order).argsort()]
        check_finite(logits.transpose(0, 1).flatten(1), range(len(inputs)), "", "logits under noise")
        return logits


@contextmanager
def hooked(modules: Iterable[nn.Module], hook: Callable[..., Any], prepend: bool = False) -> Iterator[None]:
    """Give each module the forward hook `hook(index, module, args, output)`."""
    with ExitStack() as stack:
        for index, module in enumerate(modules):
            stack.enter_context(module.register_forward_hook(partial(hook, index), prepend=prepend))
        yield


@contextmanager
def replacing_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


class _Tape:
    """The results of the calls that finish before `stop`, played back in order after each `rewind`."""

    def __init__(self) -> None:
        self._results: list[Any] = []
        self._next, self._recording, self._nested = 0, True, False

    def stop(self, *_: Any) -> None:
        self._recording = False

    def rewind(self) -> None:
        self._next = 0

    def call(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._next == len(self._results):
            if self._nested or not self._recording:
                return forward(*args, **kwargs)
            self._nested = True
            try:
                result = forward(*args, **kwargs)
            finally:
                self._nested = False
            if not self._recording:
                return result
            self._results.append(result)
        self._next += 1
        # Later layers may work in place.
        return tree_map_only(Tensor, torch.clone, self._results[self._next - 1])


def _certain_parts(module: nn.Module, uncertain: set[nn.Module]) -> Iterator[nn.Module]:
    """The largest modules that hold no uncertain one. Those without weights may change their input in place."""
    for child in module.children():
        if child in uncertain or isinstance(child, torch.jit.ScriptModule):
            continue
        if isinstance(child, nn.ModuleList | nn.ModuleDict) or not uncertain.isdisjoint(child.modules()):
            yield from _certain_parts(child, uncertain)
        elif next(child.parameters(), None) is not None:
            yield child
