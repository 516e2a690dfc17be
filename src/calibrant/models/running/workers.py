"""Whole batches side by side, each on its own cores, which wastes less than splitting every small operation."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

Job = TypeVar("Job")
Result = TypeVar("Result")
_LEAST_JOBS = 4  # for each worker, or the wait for the last job outweighs the gain
_RESIZING = threading.Lock()


def worker_count(jobs: int) -> int:
    """The most workers that share torch's threads evenly."""
    # Only OpenMP lets each thread have its own number, and Python starts no pool once the main thread has ended.
    possible = torch.backends.openmp.is_available() and threading.main_thread().is_alive()
    threads = torch.get_num_threads() if possible else 1
    return max((count for count in range(1, jobs // _LEAST_JOBS + 1) if threads % count == 0), default=1)


@contextmanager
def side_by_side(
    workers: Sequence[Callable[[Job], Result]], jobs: Sequence[Job]
) -> Iterator[Iterator[Result]]:
    """Each job's result, in order. A worker has a thread to itself, and none is still running on exit."""
    if len(workers) == 1:
        yield map(workers[0], jobs)
        return
    threads, own, ready = torch.get_num_threads(), threading.local(), threading.Barrier(len(workers))

    def settle(worker: Callable[[Job], Result]) -> None:
        own.worker = worker
        torch.get_num_threads()  # A thread's first call adopts the process's number, and must not come later.
        torch.set_num_threads(max(1, threads // len(workers)))
        ready.wait()

    pool = ThreadPoolExecutor(len(workers), "calibrant")
    try:
        with _RESIZING:
            try:
                list(pool.map(settle, workers))
            finally:
                ready.abort()
                torch.set_num_threads(threads)  # The workers also set the number that new threads adopt.
        yield pool.map(lambda job: own.worker(job), jobs)
    finally:
        pool.shutdown(cancel_futures=True)
