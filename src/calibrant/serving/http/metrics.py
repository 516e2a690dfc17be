"""What /metrics reports. The shares count from the server's start; rates of the counters give a recent window."""

import math
from collections import Counter as Tally

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from calibrant.serving.http.answering import Units

_FLAGS = {"abstain": "that abstain", "ood": "that are flagged as out of distribution"}


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("calibrant_requests", "Requests to predict.", ["status"], registry=own)
        self.seconds = Histogram("calibrant_request_seconds", "From a request to its reply.", registry=own)
        self.batches = Histogram(
            "calibrant_batch_rows", "Rows in a batch.", buckets=[2**n for n in range(9)], registry=own
        )
        self.waiting = Gauge("calibrant_queue_rows", "Rows that wait for the model.", registry=own)
        self._predictions = Counter("calibrant_predictions", "Predictions made.", registry=own)
        self._tally: Tally[str] = Tally()
        self._counts, self._shares = {}, {}
        for name, words in _FLAGS.items():
            self._counts[name] = Counter(f"calibrant_{name}", f"Predictions {words}.", registry=own)
            self._shares[name] = Gauge(
                f"calibrant_{name}_share", f"Share of predictions {words}.", registry=own
            )
            self._shares[name].set(math.nan)

    def count(self, rows: list[Units]) -> None:
        if not (units := [unit for row in rows for unit in row]):
            return
        self._predictions.inc(len(units))
        self._tally["all"] += len(units)
        for name in _FLAGS:
            self._counts[name].inc(flagged := sum(bool(unit.get(name)) for unit in units))
            self._tally[name] += flagged
            self._shares[name].set(self._tally[name] / self._tally["all"])
