"""Requests that arrive while the model is busy share its next batch. A lone request waits for nothing."""

import asyncio
from collections.abc import Callable, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from calibrant.serving.http.refusals import Refusal

Job = TypeVar("Job", bound=Sized)
Result = TypeVar("Result")


class Batcher(Generic[Job, Result]):
    """`work` runs on one thread, and gives a result or an error for each job. A job's length is its rows."""

    def __init__(
        self, work: Callable[[list[Job]], Sequence[Result | Exception]], most_rows: int, most_waiting: int
    ) -> None:
        self._work, self._most_rows, self._most_waiting = work, most_rows, most_waiting
        self._queue: list[tuple[Job, asyncio.Future[Result]]] = []
        self._draining: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "calibrant")
        self.waiting = 0

    async def submit(self, job: Job) -> Result:
        if self.waiting + len(job) > self._most_waiting:
            raise Refusal(429, f"The queue is full, with {self.waiting:,} rows waiting. Try again shortly.")
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._queue.append((job, future))
        self.waiting += len(job)
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return await future

    def _take(self) -> list[tuple[Job, asyncio.Future[Result]]]:
        count, rows = 1, len(self._queue[0][0])
        while count < len(self._queue) and (more := rows + len(self._queue[count][0])) <= self._most_rows:
            count, rows = count + 1, more
        taken, self._queue = self._queue[:count], self._queue[count:]
        self.waiting -= rows
        return taken

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        while self._queue:
            jobs, futures = zip(*self._take(), strict=True)
            try:
                results = await loop.run_in_executor(self._thread, self._work, list(jobs))
            except Exception as error:
                results = [error] * len(jobs)
            for future, result in zip(futures, results, strict=True):
                if future.cancelled():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)
