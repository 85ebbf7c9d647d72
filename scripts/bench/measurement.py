"""Tuning of a search engine to a recall target, and interleaved timing of several engines."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from dataset import Dataset, K
from threadpoolctl import threadpool_limits

CPU_COUNT = os.process_cpu_count() or 1
RECALL_TARGET = 0.95
# The number of test queries that are used to measure recall and throughput.
QUERY_COUNT = 2000
# The minimum duration of one timed run of one engine.
RUN_SECONDS = 0.3
# The pause before each run. OpenMP threads spin after a call, and would slow the next engine.
COOLDOWN_SECONDS = 0.25
# A pass over the queries is abandoned after this multiple of the requested duration.
PASS_TIMEOUT_FACTOR = 4
MAX_SEARCH_PARAMETER = 1024
# Tuning tries no greater re-rank depth once throughput is below this fraction of the best.
MIN_THROUGHPUT_FRACTION = 0.8


class CallMode(NamedTuple):
    """How queries are submitted to an engine."""

    name: str
    batch_size: int
    thread_count: int
    k: int = K


BATCH_MODE = CallMode("batches of 1,000", batch_size=1000, thread_count=CPU_COUNT)
SINGLE_QUERY_MODE = CallMode("one query a call", batch_size=1, thread_count=1)
CALL_MODES = (BATCH_MODE, SINGLE_QUERY_MODE)

# Maps (queries, search_parameter, rerank_depth, mode) to the ids of the neighbors.
type SearchFunction = Callable[[np.ndarray, int, int, CallMode], np.ndarray]


class OperatingPoint(NamedTuple):
    """The search parameters of an engine, with their recall and, once timed, their throughput."""

    search_parameter: int
    rerank_depth: int
    recall: float
    queries_per_second: float = 0.0

    def format_cells(self) -> tuple[str, str]:
        """Return the recall and the throughput as table cells."""
        return f"{self.recall:.3f}", f"{self.queries_per_second:,.0f}"


@dataclass
class Engine:
    """A searchable index with two tuning parameters.

    `search_parameter` is nprobe, or the beam width of a graph. `rerank_depth` is the number of
    candidates that are re-ranked for `K` neighbors, and `rerank_depths` lists the values to try.
    """

    search: SearchFunction
    rerank_depths: tuple[int, ...]

    def measure_throughput(
        self,
        search_parameter: int,
        rerank_depth: int,
        queries: np.ndarray,
        mode: CallMode,
        min_seconds: float,
        /,
    ) -> float:
        """Return the queries per second over complete passes that last `min_seconds` or more.

        An incomplete pass ends after `PASS_TIMEOUT_FACTOR` times `min_seconds`.
        """
        with threadpool_limits(mode.thread_count):
            self.search(
                queries[: mode.batch_size], search_parameter, rerank_depth, mode
            )  # Warm up.
            start_time = time.perf_counter()
            completed_count = 0
            while True:
                elapsed_seconds = time.perf_counter() - start_time
                offset = completed_count % len(queries)
                time_limit = min_seconds * PASS_TIMEOUT_FACTOR if offset else min_seconds
                if elapsed_seconds >= time_limit:
                    return completed_count / elapsed_seconds
                batch = queries[offset : offset + mode.batch_size]
                self.search(batch, search_parameter, rerank_depth, mode)
                completed_count += len(batch)


class BenchmarkRun(NamedTuple):
    """An engine and the operating point at which to time it."""

    engine: Engine
    point: OperatingPoint


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def find_min_search_parameter(
    measure_recall: Callable[[int], float], recall_target: float
) -> int | None:
    """Return the smallest parameter, within about 3%, whose recall reaches `recall_target`.

    Returns None if recall levels off below the target, or at `MAX_SEARCH_PARAMETER`.
    """
    low = 0
    high = 4
    while measure_recall(high) < recall_target:
        if high >= MAX_SEARCH_PARAMETER:
            return None
        if high >= 32:
            last_gain = measure_recall(high) - measure_recall(high // 2)
            if last_gain < (recall_target - measure_recall(high)) / 3:
                return None
        low = high
        high *= 2
    while high - low > max(1, high // 32):
        middle = (low + high) // 2
        if measure_recall(middle) < recall_target:
            low = middle
        else:
            high = middle
    return high


class Tuner:
    """Finds the operating points of one engine on one data set, and caches measured recalls."""

    def __init__(self, dataset: Dataset, engine: Engine) -> None:
        self._dataset = dataset
        self._engine = engine
        self._queries = dataset.test[:QUERY_COUNT]
        self._recalls: dict[tuple[int, int, int], float] = {}

    def measure_recall(self, search_parameter: int, rerank_depth: int, k: int = K) -> float:
        key = (search_parameter, rerank_depth, k)
        if key not in self._recalls:
            mode = BATCH_MODE._replace(k=k)
            result_ids = self._engine.search(self._queries, search_parameter, rerank_depth, mode)
            self._recalls[key] = self._dataset.compute_recall(result_ids)
        return self._recalls[key]

    def create_point(self, search_parameter: int, rerank_depth: int, k: int = K) -> OperatingPoint:
        """Return the operating point of these parameters, with its recall but not yet timed."""
        recall = self.measure_recall(search_parameter, rerank_depth, k)
        return OperatingPoint(search_parameter, rerank_depth, recall)

    def find_point(self, recall_target: float, rerank_depth: int, k: int) -> OperatingPoint | None:
        """Return the point with the smallest search parameter that reaches `recall_target`."""
        measure_recall = partial(self.measure_recall, rerank_depth=rerank_depth, k=k)
        search_parameter = find_min_search_parameter(measure_recall, recall_target)
        if search_parameter is None:
            return None
        return self.create_point(search_parameter, rerank_depth, k)

    def find_fastest_point(self, recall_target: float, mode: CallMode) -> OperatingPoint | None:
        """Return the fastest point that reaches `recall_target`, or None if none reaches it."""
        fastest: OperatingPoint | None = None
        for rerank_depth in self._engine.rerank_depths:
            point = self.find_point(recall_target, rerank_depth, mode.k)
            if point is None:
                continue
            throughput = max(
                self._engine.measure_throughput(
                    point.search_parameter, rerank_depth, self._queries[:1000], mode, 0.1
                )
                for _ in range(2)
            )
            if fastest is None or throughput > fastest.queries_per_second:
                fastest = point._replace(queries_per_second=throughput)
            elif throughput < MIN_THROUGHPUT_FRACTION * fastest.queries_per_second:
                break
        return fastest

    def create_tuned_run(self, mode: CallMode) -> BenchmarkRun:
        """Return the fastest run that reaches `RECALL_TARGET`; exit if there is none."""
        point = self.find_fastest_point(RECALL_TARGET, mode)
        if point is None:
            raise SystemExit(f"No setting reaches recall {RECALL_TARGET} on {self._dataset.name}")
        return BenchmarkRun(self._engine, point)


def measure_interleaved(
    runs: Sequence[BenchmarkRun], dataset: Dataset, mode: CallMode, round_count: int
) -> list[OperatingPoint]:
    """Time each of `runs` once per round, and return their points with the median throughput."""
    queries = dataset.test[:QUERY_COUNT]
    samples_by_run: list[list[float]] = [[] for _ in runs]
    for _ in range(round_count):
        for (engine, point), samples in zip(runs, samples_by_run, strict=True):
            time.sleep(COOLDOWN_SECONDS)
            throughput = engine.measure_throughput(
                point.search_parameter, point.rerank_depth, queries, mode, RUN_SECONDS
            )
            samples.append(throughput)
    return [
        run.point._replace(queries_per_second=statistics.median(samples))
        for run, samples in zip(runs, samples_by_run, strict=True)
    ]


def format_speedup(point: OperatingPoint, baseline_point: OperatingPoint) -> str:
    return f"{point.queries_per_second / baseline_point.queries_per_second:.2f}"
