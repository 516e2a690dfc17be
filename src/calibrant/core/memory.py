"""Running out of memory, which each library reports in its own way."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Row = TypeVar("Row")
Result = TypeVar("Result")
# Of torch's allocators only CUDA's has an error type. The CPU's and MPS's raise a RuntimeError, as CUDA itself does.
_SIGNS = ("out of memory", "DefaultCPUAllocator", "std::bad_alloc", "_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    """NumPy's and Arrow's errors are kinds of MemoryError."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)


def in_halves(work: Callable[[Sequence[Row]], Result], rows: Sequence[Row]) -> list[Result]:
    """The result of `work` on all the rows, or if memory runs out, its results on smaller and smaller runs."""
    try:
        return [work(rows)]
    except (MemoryError, RuntimeError) as error:
        if len(rows) == 1 or not is_out_of_memory(error):
            raise
    # Outside the handler, whose traceback keeps the failed attempt's tensors alive.
    half = len(rows) // 2
    return in_halves(work, rows[:half]) + in_halves(work, rows[half:])
