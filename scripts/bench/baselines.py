"""The libraries that shardivf is compared with, each wrapped as an `Engine`.

A baseline is named "family:spec". A built index is cached on disk for the next run.
"""

import functools
import math
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from dataset import DATA_DIRECTORY, Dataset, K
from measurement import CPU_COUNT, CallMode, Engine, SearchFunction, measure_seconds

TRAINING_ROW_COUNT = 200_000
GRAPH_BASELINE = "symqg:32,32"

# Writes a built index to the given path.
type SaveFunction = Callable[[str], object]
# Builds an index in memory.
type BuildFunction = Callable[[], SaveFunction]
# Returns the path of a saved index, and calls the given function to build it if necessary.
type IndexProvider = Callable[[BuildFunction], str]


class FaissIndex:
    """`spec` is an `index_factory` string. Unless it ends in "Flat", results are re-ranked."""

    def __init__(self, dataset: Dataset, spec: str, get_index_path: IndexProvider) -> None:
        import faiss

        def build_index() -> SaveFunction:
            faiss.omp_set_num_threads(CPU_COUNT)
            metric = faiss.METRIC_L2 if dataset.metric == "l2" else faiss.METRIC_INNER_PRODUCT
            new_index = faiss.index_factory(dataset.dim, spec, metric)
            new_index.train(dataset.train[:TRAINING_ROW_COUNT])
            new_index.add(dataset.train)
            return functools.partial(faiss.write_index, new_index)

        self._base_index = faiss.read_index(get_index_path(build_index))
        self._is_exact = spec.endswith("Flat")
        self.rerank_depths: tuple[int, ...]
        if self._is_exact:
            self._index = self._base_index
            self.rerank_depths = (K,)
        else:
            self._index = faiss.IndexRefineFlat(self._base_index, faiss.swig_ptr(dataset.train))
            self.rerank_depths = (20, 30, 50, 100, 200, 400)
        self.ivf = faiss.extract_index_ivf(self._base_index)
        self._current_parameters = (0, 0)
        self._set_thread_count = faiss.omp_set_num_threads

    def search(
        self, queries: np.ndarray, nprobe: int, rerank_depth: int, mode: CallMode
    ) -> np.ndarray:
        self._set_thread_count(mode.thread_count)
        if self._current_parameters != (nprobe, rerank_depth):
            self._current_parameters = (nprobe, rerank_depth)
            self.ivf.nprobe = nprobe
            if not self._is_exact:
                self._index.k_factor = rerank_depth / K
        return self._index.search(queries, mode.k)[1]

    def create_filtered_search(self, match_mask: np.ndarray) -> SearchFunction:
        """Return a search of the rows set in `match_mask`. Creating the selector is not timed."""
        import faiss

        selector = faiss.IDSelectorBitmap(np.packbits(match_mask, bitorder="little"))

        @functools.cache
        def get_parameters(nprobe: int, rerank_depth: int) -> object:
            ivf_parameters = faiss.SearchParametersIVF(sel=selector, nprobe=nprobe)
            if self._is_exact:
                return ivf_parameters
            return faiss.IndexRefineSearchParameters(
                k_factor=rerank_depth / K, base_index_params=ivf_parameters
            )

        def search(
            queries: np.ndarray, nprobe: int, rerank_depth: int, mode: CallMode
        ) -> np.ndarray:
            self._set_thread_count(mode.thread_count)
            parameters = get_parameters(nprobe, rerank_depth)
            return self._index.search(queries, mode.k, params=parameters)[1]

        return search


def load_faiss(dataset: Dataset, spec: str, get_index_path: IndexProvider) -> Engine:
    index = FaissIndex(dataset, spec, get_index_path)
    return Engine(index.search, index.rerank_depths)


def load_scann(dataset: Dataset, spec: str, get_index_path: IndexProvider) -> Engine:
    """`spec` is "leaf count,dimensions per block", optionally followed by ",SOAR lambda"."""
    import scann

    leaf_count, dimensions_per_block, *optional_values = map(float, spec.split(","))
    soar_lambda = optional_values[0] if optional_values else 0

    def build_index() -> SaveFunction:
        uses_dot_product = dataset.metric != "l2"
        distance = "dot_product" if uses_dot_product else "squared_l2"
        soar_options = {}
        if soar_lambda:
            soar_options = {"soar_lambda": soar_lambda, "overretrieve_factor": 1.5}
        builder = scann.scann_ops_pybind.builder(dataset.train, K, distance)
        builder = builder.tree(
            int(leaf_count),
            1,
            TRAINING_ROW_COUNT,
            spherical=dataset.metric == "cosine",
            quantize_centroids=True,
            **soar_options,
        )
        builder = builder.score_ah(
            int(dimensions_per_block),
            anisotropic_quantization_threshold=0.2 if uses_dot_product else np.nan,
        )
        new_index = builder.reorder(1).build()

        def save_index(path: str) -> None:
            os.mkdir(path)
            new_index.serialize(path, relative_path=True)

        return save_index

    index = scann.scann_ops_pybind.load_searcher(get_index_path(build_index))
    index.set_num_threads(CPU_COUNT)

    def search(queries: np.ndarray, nprobe: int, rerank_depth: int, mode: CallMode) -> np.ndarray:
        options = (mode.k, rerank_depth * mode.k // K, nprobe)
        if len(queries) == 1:
            return index.search(queries[0], *options)[0][None]
        if mode.thread_count == 1:
            return index.search_batched(queries, *options)[0]
        batch_size = len(queries) // mode.thread_count
        return index.search_batched_parallel(queries, *options, batch_size=batch_size)[0]

    return Engine(search, (20, 30, 50, 100, 200, 400, 800))


def load_rabitq(dataset: Dataset, spec: str, get_index_path: IndexProvider) -> Engine:
    """`spec` is "nlist,bits". With 32 bits, float32 vectors are kept behind the 1-bit filter."""
    import rabitqlib

    nlist, bits = map(int, spec.split(","))

    def build_index() -> SaveFunction:
        metric = "ip" if dataset.metric == "ip" else "l2"
        new_index = rabitqlib.IvfIndex(dataset.dim, nlist, nbits=bits, metric=metric)
        new_index.train(dataset.train[:TRAINING_ROW_COUNT])
        new_index.add(dataset.train, fast_quantization=True, num_threads=CPU_COUNT)
        return new_index.save

    index = rabitqlib.IvfIndex.load(get_index_path(build_index))

    def search(queries: np.ndarray, nprobe: int, rerank_depth: int, mode: CallMode) -> np.ndarray:
        # This library has no re-rank depth, so that parameter selects `high_accuracy` instead.
        return index.search(
            queries, mode.k, nprobe, high_accuracy=bool(rerank_depth), num_threads=mode.thread_count
        )[0]

    return Engine(search, (0, 1))


def load_symqg(dataset: Dataset, spec: str, get_index_path: IndexProvider) -> Engine:
    """Load SymphonyQG, a static graph index in rabitqlib. `spec` is "degree,bits"."""
    import rabitqlib

    degree, bits = map(int, spec.split(","))

    def build_index() -> SaveFunction:
        metric = "ip" if dataset.metric == "ip" else "l2"
        new_index = rabitqlib.SymqgIndex(
            dataset.dim, nbits=bits, max_degree=degree, metric=metric, seed=0
        )
        new_index.add(dataset.train, num_threads=CPU_COUNT)
        return new_index.save

    index = rabitqlib.SymqgIndex.load(get_index_path(build_index))

    def search(
        queries: np.ndarray, search_parameter: int, rerank_depth: int, mode: CallMode
    ) -> np.ndarray:
        # The beam width must grow with `search_parameter` at any k, and cannot be below k.
        beam_width = max(mode.k - K + search_parameter * math.isqrt(mode.k // K), mode.k)
        return index.search(queries, mode.k, beam_width, num_threads=mode.thread_count)[0]

    return Engine(search, (K,))


def load_lorann(dataset: Dataset, spec: str, get_index_path: IndexProvider) -> Engine:
    """`spec` is "nlist,global dimension,rank". A global dimension of 0 disables the reduction."""
    import lorann

    nlist, global_dim, rank = map(int, spec.split(","))

    def build_index() -> SaveFunction:
        new_index = lorann.LorannIndex(
            dataset.train,
            nlist,
            global_dim or None,
            quantization_bits=8,
            rank=rank,
            distance=lorann.L2 if dataset.metric == "l2" else lorann.IP,
        )
        new_index.build(n_threads=CPU_COUNT)
        return new_index.save

    index = lorann.LorannIndex.load(get_index_path(build_index))

    def search(queries: np.ndarray, nprobe: int, rerank_depth: int, mode: CallMode) -> np.ndarray:
        query_input = queries[0] if len(queries) == 1 else queries
        rerank_count = rerank_depth * mode.k // K
        ids = index.search(query_input, mode.k, nprobe, rerank_count, n_threads=mode.thread_count)
        return ids.reshape(-1, mode.k)

    return Engine(search, (30, 50, 100, 200, 400, 800))


LOADERS_BY_FAMILY = {
    "faiss": load_faiss,
    "scann": load_scann,
    "rabitq": load_rabitq,
    "symqg": load_symqg,
    "lorann": load_lorann,
}

# The IVF baselines with the fastest known searches on the data sets of make_data.py.
TUNED_IVF_BASELINES = {
    "fashion-784": "faiss:IVF512,PQ196x4fs scann:512,2 rabitq:512,32 lorann:512,128,32",
    "sift-128": "faiss:IVF2048,PQ64x4fs scann:2048,2 rabitq:4096,32 lorann:2048,96,32",
    "minilm-384": "faiss:IVF4096,PQ96x4fs scann:2048,3,1.0 rabitq:4096,32 lorann:2048,256,32",
    "tokens-768": "faiss:IVF4096,PQ192x4fs scann:4096,4,1.0 rabitq:4096,32 lorann:4096,256,32",
}


def _get_ivf_baselines(dataset: Dataset) -> list[str]:
    """Return one baseline of each IVF family, Faiss first, tuned or else scaled to `dataset`."""
    if dataset.name in TUNED_IVF_BASELINES:
        return TUNED_IVF_BASELINES[dataset.name].split()
    record_count, dim = dataset.train.shape
    nlist = 2 ** round(math.log2(3 * record_count**0.5))
    subvector_count = dim // math.gcd(dim, 4 if dim > 256 else 2)
    global_dim = 256 if dim > 256 else 0
    return [
        f"faiss:IVF{nlist},PQ{subvector_count}x4fs",
        f"scann:{nlist},2",
        f"rabitq:{nlist},32",
        f"lorann:{nlist},{global_dim},32",
    ]


def get_default_baselines(dataset: Dataset) -> list[str]:
    return [GRAPH_BASELINE, *_get_ivf_baselines(dataset)]


class FaissBaselines(NamedTuple):
    """The names of IVFFlat and of PQ fast scan, with the same nlist."""

    flat: str
    fast_scan: str


def get_faiss_baselines(dataset: Dataset) -> FaissBaselines:
    fast_scan = _get_ivf_baselines(dataset)[0]
    ivf_prefix = fast_scan.split(",")[0]
    return FaissBaselines(f"{ivf_prefix},Flat", fast_scan)


def _get_cache_directory(dataset: Dataset, name: str) -> Path:
    return DATA_DIRECTORY / "peers" / dataset.fingerprint / name.replace(":", "-")


def is_cached(dataset: Dataset, name: str) -> bool:
    return _get_cache_directory(dataset, name).exists()


def create_cached_provider(dataset: Dataset, name: str) -> IndexProvider:
    directory = _get_cache_directory(dataset, name)

    def get_index_path(build_index: BuildFunction) -> str:
        if not directory.exists():
            staging_directory = Path(f"{directory}.partial")
            shutil.rmtree(staging_directory, ignore_errors=True)
            staging_directory.mkdir(parents=True)
            save_index = build_index()
            save_index(str(staging_directory / "index"))
            staging_directory.rename(directory)
        return str(directory / "index")

    return get_index_path


def load_baseline(dataset: Dataset, name: str) -> Engine:
    """Load the baseline `name`, or raise ImportError if its library is not installed."""
    family, spec = name.split(":")
    return LOADERS_BY_FAMILY[family](dataset, spec, create_cached_provider(dataset, name))


class _BuildFinishedError(Exception):
    """Aborts a loader as soon as its index is built. The argument is the build time in seconds."""


def measure_build_seconds(dataset: Dataset, name: str) -> float:
    """Build the baseline `name` in memory, without the cache, and return the elapsed seconds."""

    def time_build_and_abort(build_index: BuildFunction) -> str:
        raise _BuildFinishedError(measure_seconds(build_index))

    family, spec = name.split(":")
    try:
        LOADERS_BY_FAMILY[family](dataset, spec, time_build_and_abort)
    except _BuildFinishedError as finished:
        return finished.args[0]
    raise AssertionError(f"the loader of {name} did not build an index")
