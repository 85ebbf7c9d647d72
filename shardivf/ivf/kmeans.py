"""Centroid training: k-means on a sample, and bisecting k-means for splitting a cell.

Most initial centroids are random sample vectors, and the rest are chosen by k-means++. The
assignment step uses a `Router`, that is, the same quantized scan as a search.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardivf.common.arrays import find_unique_rows
from shardivf.common.thread_pool import ThreadPool
from shardivf.ivf.router import CoarseQuantizer, Router
from shardivf.ivf.space import VectorSpace
from shardivf_workers.kernels.index import kmeans as kmeans_kernels
from shardivf_workers.kernels.quantization.encoding import COSINE
from shardivf_workers.kernels.runtime.array_types import (
    Float32Matrix,
    Float64Array,
    Float64Matrix,
    Int32Array,
    Int64Array,
)

# The sample size per cell for an index's first training, which writes may be waiting for.
QUICK_SAMPLES_PER_CELL = 40
# The sample size per cell for any later training.
FULL_SAMPLES_PER_CELL = 64
# The sample has at least this many vectors, if that many exist.
MIN_SAMPLE_SIZE = 10_000
# The limit on Lloyd iterations. On minilm-384, two more would save 6% of the scanned entries.
MAX_ITERATION_COUNT = 3
# Training stops when an iteration reduces the squared error by less than this fraction.
CONVERGENCE_TOLERANCE = 0.002
# The number of seeds chosen by k-means++, which finds small, distant clusters. Each one costs a
# comparison with the whole sample.
KMEANS_PLUS_PLUS_SEED_COUNT = 256
# The number of candidates drawn for each k-means++ seed, since rejection sampling discards some.
PROPOSALS_PER_SEED = 4
# Up to this number of cells, ranking all centroids is about as fast as routing in two levels.
MAX_FLAT_CELL_COUNT = 512
# The mean number of cells per coarse cluster in a large index.
CELLS_PER_COARSE_CLUSTER = 32
# The number of vectors processed at a time, so that they stay in cache from reading to routing.
CHUNK_ROWS = 512
# The fewest sample vectors that are worth assigning on a separate thread.
MIN_CHUNK_ROWS = CHUNK_ROWS // 4
# The fewest cells whose means are worth computing on a separate thread.
MIN_CHUNK_CELL_COUNT = 32
# The most cells whose means one thread computes at a time.
MAX_CHUNK_CELL_COUNT = 128

# Returns the vectors at the given indices.
type VectorReader = Callable[[np.ndarray], Float32Matrix]


class SampleAssignment(NamedTuple):
    """The nearest centroid of each sample vector, and the distance to it."""

    cells: Int32Array
    distances: Float64Array


def train_centroids(
    space: VectorSpace,
    read_vectors: VectorReader,
    vector_count: int,
    nlist: int,
    thread_pool: ThreadPool,
    samples_per_cell: int = FULL_SAMPLES_PER_CELL,
) -> Float32Matrix:
    """Return `nlist` centroids for the `vector_count` vectors that `read_vectors` provides.

    The result is deterministic. It has fewer than `nlist` centroids only if the sample has too few
    distinct vectors.
    """
    rng = np.random.default_rng(0)
    sample_size = max(nlist * samples_per_cell, MIN_SAMPLE_SIZE)
    sample_indices = np.sort(rng.permutation(vector_count)[:sample_size])
    sample = TrainingSample(space, read_vectors, sample_indices, thread_pool)
    centroids, assignment = _seed_centroids(sample, nlist, rng)
    for _ in range(MAX_ITERATION_COUNT):
        previous_error = assignment.distances.sum()
        centroids = update_centroids(sample, centroids, assignment, rng)
        assignment = sample.assign_cells(centroids, assignment.cells)
        if assignment.distances.sum() >= previous_error * (1 - CONVERGENCE_TOLERANCE):
            break
    return update_centroids(sample, centroids, assignment, rng)


def get_coarse_cluster_count(cell_count: int) -> int:
    """Return the number of coarse clusters for `cell_count` cells.

    An index with few cells gets smaller clusters, which halves the centroids that a query compares
    on fashion-784.
    """
    return max(cell_count // CELLS_PER_COARSE_CLUSTER, int(2.5 * cell_count**0.5))


def train_coarse_quantizer(
    space: VectorSpace,
    centroids: Float32Matrix,
    thread_pool: ThreadPool,
    cells: Int32Array | None = None,
) -> CoarseQuantizer:
    """Cluster `centroids`, whose cell ids are `cells`, or consecutive from 0 if that is None."""
    cell_count = len(centroids)
    if cells is None:
        cells = np.arange(cell_count, dtype=np.int32)
    if cell_count > MAX_FLAT_CELL_COUNT:
        cluster_count = get_coarse_cluster_count(cell_count)
        coarse_centroids = train_centroids(
            space, centroids.__getitem__, cell_count, cluster_count, thread_pool
        )
    else:
        coarse_centroids = centroids[:1]
    return CoarseQuantizer(space, coarse_centroids, cells, centroids)


def run_bisecting_kmeans(
    space: VectorSpace, vectors: Float32Matrix, cluster_count: int
) -> Float32Matrix:
    """Return the centroids of up to `cluster_count` clusters of similar size.

    Equal vectors are never separated, so duplicates can result in fewer clusters.
    """
    points = space.normalize_for_clustering(vectors)
    labels = np.empty(len(vectors), np.int32)
    next_label = 0
    # Each element holds the indices of some points, and the number of clusters to make of them.
    stack = [(np.arange(len(points), dtype=np.int32), cluster_count)]
    while stack:
        members, target_count = stack.pop()
        # The kernel reorders `members` so that the left half comes first.
        left_size = kmeans_kernels.bisect_cluster(points, members) if target_count > 1 else 0
        if 0 < left_size < len(members):
            left_count = round(target_count * left_size / len(members))
            left_count = min(max(left_count, 1), target_count - 1)
            stack.append((members[:left_size], left_count))
            stack.append((members[left_size:], target_count - left_count))
        else:
            labels[members] = next_label
            next_label += 1
    _, first_members = np.unique(labels, return_index=True)
    return compute_cell_means(space, vectors, labels, points[first_members])


def compute_cell_means(
    space: VectorSpace, vectors: Float32Matrix, cells: Int32Array, centroids: Float32Matrix
) -> Float32Matrix:
    """Return the mean of the `vectors` in each cell, or its row of `centroids` if it has none.

    `cells[i]` is the index in `centroids` of the cell of `vectors[i]`.
    """
    sums = np.zeros(centroids.shape)
    kmeans_kernels.accumulate_cell_sums(space.assignment_metric, vectors, cells, sums)
    cell_sizes = np.bincount(cells, minlength=len(centroids))
    return _convert_sums_to_means(space, sums, cell_sizes, centroids)


def _convert_sums_to_means(
    space: VectorSpace, sums: Float64Matrix, cell_sizes: Int64Array, centroids: Float32Matrix
) -> Float32Matrix:
    """Return the means, with unit norm under `cosine`. An undefined mean keeps its centroid."""
    divisors = np.linalg.norm(sums, axis=1) if space.metric == COSINE else cell_sizes
    is_defined = divisors > 1e-9
    means = centroids.copy()
    means[is_defined] = sums[is_defined] / divisors[is_defined, None]
    return means


class TrainingSample:
    """The vectors that k-means is fitted to. They are read in chunks on each pass, not copied."""

    def __init__(
        self,
        space: VectorSpace,
        read_vectors: VectorReader,
        vector_indices: np.ndarray,
        thread_pool: ThreadPool,
    ) -> None:
        self.space = space
        self.metric = space.assignment_metric
        self.size = len(vector_indices)
        self._read_vectors = read_vectors
        self._vector_indices = vector_indices
        self._thread_pool = thread_pool

    def read_vectors(self, sample_indices: np.ndarray) -> Float32Matrix:
        return self._read_vectors(self._vector_indices[sample_indices])

    def assign_cells(
        self, centroids: Float32Matrix, previous_cells: Int32Array | None = None
    ) -> SampleAssignment:
        """Find the nearest of `centroids` for each sample vector.

        `previous_cells` affects only speed: vectors that were in the same coarse cluster are routed
        together, since they scan the same centroid lists.
        """
        coarse_quantizer = train_coarse_quantizer(self.space, centroids, self._thread_pool)
        router = Router(coarse_quantizer, self.metric)
        cells = np.empty(self.size, np.int32)
        distances = np.empty(self.size)
        if previous_cells is None:
            order = np.arange(self.size)
        else:
            clusters = coarse_quantizer.initial_members.coarse_clusters[previous_cells, 0]
            order = np.argsort(clusters, kind="stable")

        def assign_chunk(chunk: slice) -> None:
            sample_indices = order[chunk]
            vectors = self.read_vectors(sample_indices)
            nearest_cells = router.find_nearest_cells(vectors, self.space.rotate_vectors(vectors))
            chunk_distances = np.empty(len(sample_indices))
            kmeans_kernels.compute_centroid_distances(
                self.metric, vectors, centroids, nearest_cells, chunk_distances
            )
            cells[sample_indices] = nearest_cells
            distances[sample_indices] = chunk_distances

        self._thread_pool.map_slices(assign_chunk, self.size, MIN_CHUNK_ROWS, CHUNK_ROWS)
        return SampleAssignment(cells, distances)

    def compute_means(
        self, cells: Int32Array, cell_sizes: Int64Array, centroids: Float32Matrix
    ) -> Float32Matrix:
        """Do `compute_cell_means` for the sample, in parallel over ranges of cells."""
        order = np.argsort(cells, kind="stable")
        offsets = np.append(0, np.cumsum(cell_sizes))

        def compute_range_means(cell_range: slice) -> Float32Matrix:
            sums = np.zeros(centroids[cell_range].shape)
            members = order[offsets[cell_range.start] : offsets[cell_range.stop]]
            for chunk in np.array_split(members, len(members) // CHUNK_ROWS + 1):
                kmeans_kernels.accumulate_cell_sums(
                    self.metric, self.read_vectors(chunk), cells[chunk] - cell_range.start, sums
                )
            return _convert_sums_to_means(
                self.space, sums, cell_sizes[cell_range], centroids[cell_range]
            )

        means = self._thread_pool.map_slices(
            compute_range_means, len(centroids), MIN_CHUNK_CELL_COUNT, MAX_CHUNK_CELL_COUNT
        )
        return np.concatenate(means)


def _seed_centroids(
    sample: TrainingSample, nlist: int, rng: np.random.Generator
) -> tuple[Float32Matrix, SampleAssignment]:
    """Return up to `nlist` distinct initial centroids, and the sample's assignment to them.

    The k-means++ seeds are drawn in rounds, so that one pass over the sample serves many of them.
    """
    random_seed_count = max(nlist - KMEANS_PLUS_PLUS_SEED_COUNT, 1)
    random_seeds = sample.read_vectors(rng.permutation(sample.size)[:random_seed_count])
    centroids = random_seeds[find_unique_rows(random_seeds)]
    cells, distances = sample.assign_cells(centroids)
    while len(centroids) < nlist and distances.any():
        seed_count = min(nlist - len(centroids), 4 * len(centroids), KMEANS_PLUS_PLUS_SEED_COUNT)
        seeds = _draw_seeds(sample, distances, seed_count, rng)
        seed_assignment = sample.assign_cells(seeds)
        is_nearer = seed_assignment.distances < distances
        if not is_nearer.any():
            # The remaining vectors differ from the centroids by less than float32 can resolve.
            break
        cells[is_nearer] = len(centroids) + seed_assignment.cells[is_nearer]
        distances[is_nearer] = seed_assignment.distances[is_nearer]
        centroids = np.concatenate([centroids, seeds])
    return centroids, SampleAssignment(cells, distances)


def _draw_seeds(
    sample: TrainingSample, distances: Float64Array, max_seed_count: int, rng: np.random.Generator
) -> Float32Matrix:
    """Draw up to `max_seed_count` sample vectors from the k-means++ distribution.

    Proposals are drawn in proportion to `distances`, and then rejected according to their distance
    from the seeds that this call has already accepted.
    """
    proposal_indices = rng.choice(
        sample.size, PROPOSALS_PER_SEED * max_seed_count, p=distances / distances.sum()
    )
    proposals = sample.read_vectors(proposal_indices)
    thresholds = rng.random(len(proposal_indices)) * distances[proposal_indices]
    accepted_indices = np.empty(max_seed_count, np.int64)
    accepted_count = kmeans_kernels.accept_seeds(
        sample.metric, proposals, thresholds, accepted_indices
    )
    return proposals[accepted_indices[:accepted_count]]


def update_centroids(
    sample: TrainingSample,
    centroids: Float32Matrix,
    assignment: SampleAssignment,
    rng: np.random.Generator,
) -> Float32Matrix:
    """Run the update step of k-means: return each cell's mean, or a new seed if it is empty."""
    cell_sizes = np.bincount(assignment.cells, minlength=len(centroids))
    means = sample.compute_means(assignment.cells, cell_sizes, centroids)
    empty_cells = np.flatnonzero(cell_sizes == 0)
    if len(empty_cells) and assignment.distances.any():
        max_seed_count = min(len(empty_cells), KMEANS_PLUS_PLUS_SEED_COUNT)
        seeds = _draw_seeds(sample, assignment.distances, max_seed_count, rng)
        means[empty_cells[: len(seeds)]] = seeds
    return means
