"""Compare the flat codec with Faiss IVFFlat, and the pq codec with Faiss PQ fast scan.

    python scripts/bench/codec_speeds.py sift-128 minilm-384

PQ fast scan has exact re-ranking and the same code size as the pq codec. Both engines are tuned to
a recall@10 of 0.95, and timed as in compare.py.
"""

import re

from baselines import get_faiss_baselines, load_baseline
from dataset import Dataset
from measurement import Tuner, format_speedup, measure_interleaved
from reporting import create_parser, print_header, print_row
from shardivf_engine import create_recall_engine, open_benchmark_indexes

ROUND_COUNT = 5


def get_code_size(fast_scan_name: str) -> int:
    """Return the bytes per code of a 4-bit PQ baseline, rounded down to a multiple of four."""
    subvector_count = int(re.findall(r"PQ(\d+)x4", fast_scan_name)[0])
    return subvector_count // 8 * 4


def print_report(dataset: Dataset, baseline_name: str, **options: object) -> None:
    baseline = load_baseline(dataset, baseline_name)
    with open_benchmark_indexes(dataset, None, **options) as indexes:
        print(f"\n{dataset.name}, {options}, compared with {baseline_name}: {indexes.summary}\n")
        print_header("Calls", "Faiss recall", "Queries/s", "shardivf recall", "Queries/s", "Ratio")
        for mode, index in indexes.by_mode.items():
            engines = (baseline, create_recall_engine(index))
            runs = [Tuner(dataset, engine).create_tuned_run(mode) for engine in engines]
            baseline_point, shardivf_point = measure_interleaved(runs, dataset, mode, ROUND_COUNT)
            print_row(
                mode.name,
                *baseline_point.format_cells(),
                *shardivf_point.format_cells(),
                format_speedup(shardivf_point, baseline_point),
            )


def main() -> None:
    for dataset in map(Dataset, create_parser(__doc__).parse_args().sets):
        names = get_faiss_baselines(dataset)
        print_report(dataset, names.flat, codec="flat")
        print_report(dataset, names.fast_scan, codec="pq", code_size=get_code_size(names.fast_scan))


if __name__ == "__main__":
    main()
