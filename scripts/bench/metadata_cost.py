"""Measure the cost of string ids and metadata: load time, size, and per-tenant filtered search.

    python scripts/bench/metadata_cost.py sift-128

Each record has a UUID and five fields, one of which names one of 10,000 tenants. The index is
embedded. Each search is one query with a filter for another tenant. In the first pass every filter
is new. The first filtered call, which indexes the field, is reported separately.
"""

import statistics
import time
import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from dataset import Dataset, K
from measurement import measure_seconds
from reporting import create_parser, print_header, print_row
from shardivf_engine import compile_kernels

import shardivf

TENANT_COUNT = 10_000
ROUND_COUNT = 5


def generate_string_ids(record_count: int, rng: np.random.Generator) -> list[str]:
    return [str(uuid.UUID(bytes=rng.bytes(16))) for _ in range(record_count)]


def generate_metadata(record_count: int, rng: np.random.Generator) -> list[dict[str, Any]]:
    tenants = rng.integers(TENANT_COUNT, size=record_count).tolist()
    scores = rng.random(record_count).tolist()
    return [
        {
            "tenant": f"tenant-{tenant}",
            "day": f"2026-{row % 12 + 1:02}-15",
            "page": row % 300,
            "score": score,
            "public": score > 0.5,
        }
        for row, (tenant, score) in enumerate(zip(tenants, scores, strict=True))
    ]


def measure_search_microseconds(
    index: shardivf.Index, dataset: Dataset, filters: Sequence[dict[str, str] | None]
) -> float:
    """Run one single-query search for each of `filters`, and return the mean latency."""
    queries = np.resize(dataset.test, (len(filters), dataset.dim))
    searches = list(zip(queries, filters, strict=True))
    start_time = time.perf_counter()
    for query, where in searches:
        index.search(query, K, where=where)
    return 1e6 * (time.perf_counter() - start_time) / len(filters)


def print_tenant_searches(index: shardivf.Index, dataset: Dataset) -> None:
    measure_microseconds = partial(measure_search_microseconds, index, dataset)
    tenant_filters = [{"tenant": f"tenant-{tenant}"} for tenant in range(TENANT_COUNT)]
    index.search(dataset.test, K)
    index.optimize()
    first_call = measure_microseconds([{"tenant": "nobody"}])
    first_pass = measure_microseconds(tenant_filters)
    unfiltered_samples = []
    filtered_samples = []
    for _ in range(ROUND_COUNT):
        unfiltered_samples.append(measure_microseconds([None] * TENANT_COUNT))
        filtered_samples.append(measure_microseconds(tenant_filters))
    unfiltered = statistics.median(unfiltered_samples)
    later_passes = statistics.median(filtered_samples)

    print_header(
        "Unfiltered, µs",
        "First call, ms",
        "First pass, µs",
        "Ratio",
        "Later passes, µs",
        "Ratio",
        "Bytes a record",
    )
    print_row(
        f"{unfiltered:.0f}",
        f"{first_call / 1000:.0f}",
        f"{first_pass:.0f}",
        f"{first_pass / unfiltered:.2f}",
        f"{later_passes:.0f}",
        f"{later_passes / unfiltered:.2f}",
        f"{index.stats().filter_bytes / len(index):.0f}",
    )


def print_report(dataset: Dataset) -> None:
    record_count = len(dataset.train)
    rng = np.random.default_rng(0)
    string_ids = generate_string_ids(record_count, rng)
    cases: dict[str, Any] = {
        "integers": (np.arange(record_count), None),
        "strings": (string_ids, None),
        "strings, five fields": (string_ids, generate_metadata(record_count, rng)),
    }
    print(f"\n{dataset.name}\n")
    print_header(
        "Ids",
        "Load, s",
        "Ratio",
        "Row table, bytes a record",
        "Disk beside the vector, bytes a record",
    )
    load_seconds = {}
    for name, (ids, metadata) in cases.items():
        with shardivf.open(None, metric=dataset.metric) as index:
            upsert_records = partial(index.upsert, ids, dataset.train, metadata)
            load_seconds[name] = measure_seconds(upsert_records)
            stats = index.stats()
            print_row(
                name,
                f"{load_seconds[name]:.1f}",
                f"{load_seconds[name] / load_seconds['integers']:.2f}",
                f"{stats.table_bytes / record_count:.0f}",
                f"{(stats.disk_bytes - dataset.train.nbytes) / record_count:.0f}",
            )
            if metadata:
                print()
                print_tenant_searches(index, dataset)


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    compile_kernels()
    for dataset in map(Dataset, arguments.sets):
        print_report(dataset)


if __name__ == "__main__":
    main()
