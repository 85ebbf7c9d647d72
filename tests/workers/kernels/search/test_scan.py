import math
from typing import NamedTuple

import numpy as np
import pytest
from helpers.datasets import METRICS, compute_distances, make_clustered_vectors, make_probes

from shardivf.ivf.space import VectorSpace, encode_entries
from shardivf_workers import codecs
from shardivf_workers.arena import PrivateArena
from shardivf_workers.kernels.quantization import product
from shardivf_workers.kernels.search.scan import MAX_CANDIDATE_COUNT, scan_lists
from shardivf_workers.kernels.search.scan_types import (
    FULL_SCAN,
    NO_DISTANCE_BIAS,
    DistanceBias,
    ScanParameters,
    ScanSubset,
)
from shardivf_workers.posting_lists import PostingLists

# With these parameters, every scanned entry is a candidate, and the bounds are at one sigma.
ALL_CANDIDATES = ScanParameters(10**4, np.inf, 1.0, 1.0)


class QueryResult(NamedTuple):
    """The part of a scan's result that belongs to one query."""

    rows: np.ndarray
    lower_bounds: np.ndarray
    upper_bounds: np.ndarray
    scanned_count: int

    @property
    def estimates(self):
        return (self.lower_bounds + self.upper_bounds) / 2


class EncodedVectors:
    """Posting lists in which `vectors[i]` is row i of cell `cells[i]`."""

    def __init__(self, vectors, cells, metric="l2", codec_name="sq", code_size=None):
        self.space = VectorSpace(vectors.shape[1], metric, codec_name, code_size)
        self.cells = cells.astype(np.int32)
        cell_count = cells.max() + 1
        centroids = [
            vectors[cells == cell].mean(axis=0) if cell in cells else vectors[0]
            for cell in range(cell_count)
        ]
        origins = self.space.rotate_vectors(np.array(centroids))
        self.codec_parameters = codecs.center_codec(self.space.codec_parameters, origins)
        rotated_vectors = self.space.rotate_vectors(vectors)
        entries = encode_entries(
            self.codec_parameters, rotated_vectors, self.cells[:, None], origins
        )
        entries.set_rows(np.arange(len(vectors), dtype=np.int32))
        self.lists = PostingLists(PrivateArena(), self.codec_parameters)
        self.lists.create_lists(
            np.arange(cell_count, dtype=np.int32), origins, np.zeros(cell_count, np.int64)
        )
        self.lists.append_entries(self.cells, entries.words)

    def scan_cells(self, queries, cells, parameters, subset=FULL_SCAN, bias=NO_DISTANCE_BIAS):
        """Scan `cells[i]` for query i, and return a `QueryResult` for each query in the result."""
        prepared = codecs.prepare_queries(self.codec_parameters, self.space.rotate_vectors(queries))
        candidates = scan_lists(
            self.lists.view, prepared, make_probes(cells), parameters, bias, subset
        )
        boundaries = np.cumsum(candidates.counts)[:-1]
        columns = (
            np.split(candidates.rows, boundaries),
            np.split(candidates.lower_bounds, boundaries),
            np.split(candidates.upper_bounds, boundaries),
            candidates.scanned_counts,
        )
        return [QueryResult(*fields) for fields in zip(*columns, strict=True)]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("dim", "codec_name"),
    [
        (3, "sq"),
        (17, "sq"),
        (97, "sq"),
        (256, "sq"),
        (300, "sq"),
        (1030, "sq"),
        (97, "pq"),
        (1030, "pq"),
    ],
)
@pytest.mark.parametrize("query_count", [1, 2, 3, 7, 37])
def test_estimates_are_unbiased_and_within_their_stated_error(metric, dim, codec_name, query_count):
    list_sizes = [1, 0, 15, 16, 17, 33, 300]
    cells = np.repeat(np.arange(len(list_sizes)), list_sizes)
    vectors = make_clustered_vectors(sum(list_sizes), dim)
    queries = make_clustered_vectors(query_count, dim, seed=1)
    probed_cells = [
        np.random.default_rng(seed).permutation(len(list_sizes))[:5] for seed in range(query_count)
    ]
    encoded = EncodedVectors(vectors, cells, metric, codec_name)

    results = encoded.scan_cells(queries, probed_cells, ALL_CANDIDATES)

    assert len(results) == query_count
    distances = compute_distances(metric, queries, vectors)
    z_scores = []
    for i, result in enumerate(results):
        assert sorted(result.rows) == np.flatnonzero(np.isin(cells, probed_cells[i])).tolist()
        assert result.scanned_count == len(result.rows)
        sigmas = (result.upper_bounds - result.lower_bounds) / 2
        z_scores.extend((result.estimates - distances[i, result.rows]) / sigmas)
    assert abs(np.mean(z_scores)) < 0.5
    assert 0.3 < np.std(z_scores) < 1.25
    assert np.max(np.abs(z_scores)) < 5.5


@pytest.mark.parametrize("candidate_count", [1, 10, 700])
def test_pruning_keeps_only_entries_that_can_be_among_the_nearest(candidate_count):
    encoded = EncodedVectors(make_clustered_vectors(5000, 64), np.arange(5000) % 7)
    queries = make_clustered_vectors(9, 64, seed=1)
    probed_cells = np.tile(np.arange(7), (9, 1))
    parameters = ALL_CANDIDATES._replace(candidate_count=candidate_count)

    pruned_results = encoded.scan_cells(queries, probed_cells, parameters)

    full_results = encoded.scan_cells(queries, probed_cells, ALL_CANDIDATES)
    for pruned, full in zip(pruned_results, full_results, strict=True):
        sorted_upper_bounds = np.sort(full.upper_bounds)
        exact_limit = sorted_upper_bounds[candidate_count - 1]
        tolerated_limit = sorted_upper_bounds[candidate_count + candidate_count // 8 + 1]
        required_rows = set(full.rows[full.lower_bounds <= exact_limit])
        permitted_rows = set(full.rows[full.lower_bounds <= tolerated_limit])
        assert required_rows <= set(pruned.rows) <= permitted_rows


def test_max_distance_limits_the_lower_bounds_of_candidates():
    vectors = make_clustered_vectors(500, 20)
    encoded = EncodedVectors(vectors, np.zeros(500, int))
    [full] = encoded.scan_cells(vectors[:1], [[0]], ALL_CANDIDATES)
    max_distance = float(np.median(full.lower_bounds))
    parameters = ALL_CANDIDATES._replace(max_distance=max_distance)

    [limited] = encoded.scan_cells(vectors[:1], [[0]], parameters)

    assert sorted(limited.rows) == sorted(full.rows[full.lower_bounds <= max_distance])


def test_distance_bias_is_added_to_each_distance():
    vectors = make_clustered_vectors(700, 20)
    encoded = EncodedVectors(vectors, np.arange(700) % 2)
    bias = DistanceBias(np.random.default_rng(0).random(700, np.float32), np.float32([50, -3, 0]))
    probed_cells = [[0, 1]] * 3

    unbiased_results = encoded.scan_cells(vectors[:3], probed_cells, ALL_CANDIDATES)
    biased_results = encoded.scan_cells(vectors[:3], probed_cells, ALL_CANDIDATES, bias=bias)

    for query_factor, unbiased, biased in zip(
        bias.query_factors, unbiased_results, biased_results, strict=True
    ):
        assert np.array_equal(unbiased.rows, biased.rows)
        expected = query_factor * bias.row_factors[unbiased.rows]
        np.testing.assert_allclose(biased.lower_bounds - unbiased.lower_bounds, expected, atol=1e-3)


def test_subsets_partition_the_cells_and_unknown_cells_are_skipped():
    vectors = make_clustered_vectors(60, 8)
    encoded = EncodedVectors(vectors, np.arange(60) % 6)
    probed_cells = [[5, 4, 99, 3, 2, -1, 1, 0]]

    for part_index in range(3):
        subset = ScanSubset(part_index=part_index, part_count=3)
        [result] = encoded.scan_cells(vectors[:1], probed_cells, ALL_CANDIDATES, subset)
        assert sorted(result.rows) == list(range(part_index, 60, 3))


def test_tombstones_are_never_candidates():
    vectors = make_clustered_vectors(100, 8)
    encoded = EncodedVectors(vectors, np.arange(100) % 3, "ip")
    deleted_rows = np.arange(0, 100, 2, dtype=np.int32)
    encoded.lists.delete_entries(encoded.cells[deleted_rows], deleted_rows)

    [result] = encoded.scan_cells(-vectors[:1], [[0, 1, 2]], ALL_CANDIDATES)

    assert sorted(result.rows) == list(range(1, 100, 2))
    assert result.scanned_count == 50


def test_all_ties_remain_candidates_and_the_result_size_is_bounded():
    row_count = 50_000
    query_count = 200
    vectors = np.ones((row_count, 4), np.float32)
    encoded = EncodedVectors(vectors, np.zeros(row_count, int))
    parameters = ScanParameters(10, np.inf, 3.0, 1.0)

    results = encoded.scan_cells(vectors[:query_count], [[0]] * query_count, parameters)

    assert len(results) == math.ceil(MAX_CANDIDATE_COUNT / row_count) < query_count
    assert {len(result.rows) for result in results} == {row_count}


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("dim", "query_count", "scale"), [(1, 1, 1), (17, 2, 1e-9), (97, 7, 1e9), (300, 37, 1)]
)
def test_flat_entries_give_exact_distances(metric, dim, query_count, scale):
    cells = np.repeat(np.arange(5), [1, 16, 17, 48, 300])
    vectors = make_clustered_vectors(len(cells), dim) * np.float32(scale)
    queries = make_clustered_vectors(query_count, dim, seed=1) * np.float32(scale)
    encoded = EncodedVectors(vectors, cells, metric, "flat")

    results = encoded.scan_cells(queries, [range(5)] * query_count, ALL_CANDIDATES)

    for result, distances in zip(results, compute_distances(metric, queries, vectors), strict=True):
        assert sorted(result.rows) == list(range(len(cells)))
        tolerance = 1e-5 * abs(distances).max()
        np.testing.assert_allclose(result.estimates, distances[result.rows], atol=tolerance)


def compute_reference_pq_estimates(codec_parameters, query_residuals, residuals):
    """Return the squared distances that pq estimates, without the rounding of its tables."""
    squared_norms = (residuals**2).sum(axis=1)
    directions = residuals * (codec_parameters.padded_dim / squared_norms[:, None]) ** 0.5
    decoded = np.empty_like(residuals)
    for subvector in range(codec_parameters.subvector_count):
        start = subvector * codec_parameters.padded_dim // codec_parameters.subvector_count
        end = (subvector + 1) * codec_parameters.padded_dim // codec_parameters.subvector_count
        codewords = codec_parameters.codebook[start:end].T
        codes = compute_distances("l2", directions[:, start:end], codewords).argmin(axis=1)
        decoded[:, start:end] = codewords[codes]
    decoded *= (squared_norms / (decoded * residuals).sum(axis=1))[:, None]
    query_squared_norms = (query_residuals**2).sum(axis=1)
    return query_squared_norms[:, None] + squared_norms - 2 * query_residuals @ decoded.T


@pytest.mark.parametrize(("dim", "code_size"), [(2, 4), (40, 12), (97, 56), (2048, 1024)])
def test_pq_estimates_match_the_reference_implementation(dim, code_size):
    vectors = make_clustered_vectors(70, dim)
    queries = make_clustered_vectors(3, dim, seed=1)
    encoded = EncodedVectors(vectors, np.zeros(70, int), "l2", "pq", code_size)

    results = encoded.scan_cells(queries, [[0]] * 3, ALL_CANDIDATES)

    assert encoded.codec_parameters.subvector_count == 2 * code_size
    assert encoded.codec_parameters.entry_words * 4 == code_size + 16
    origin = encoded.space.rotate_vectors(vectors.mean(axis=0, keepdims=True))
    residuals = (encoded.space.rotate_vectors(vectors) - origin).astype(float)
    query_residuals = (encoded.space.rotate_vectors(queries) - origin).astype(float)
    reference = compute_reference_pq_estimates(encoded.codec_parameters, query_residuals, residuals)
    for result, expected in zip(results, reference, strict=True):
        errors = abs(result.estimates - expected[result.rows])
        assert (errors < 2 * (result.upper_bounds - result.lower_bounds)).all()
        assert errors.mean() < 0.2 * expected.std()


def test_pq_codebook_is_more_accurate_than_one_sign_bit_per_dimension():
    space = VectorSpace(64, "l2", "pq")
    rotated_vectors = space.rotate_vectors(make_clustered_vectors(3000, 64))
    cells = np.zeros((3000, 1), np.int32)

    entries = encode_entries(
        space.codec_parameters, rotated_vectors, cells, np.zeros((1, 64), np.float32)
    )

    stated_errors = entries.words[:, -2].copy().view(np.float32)
    relative_errors = stated_errors / entries.residual_norms
    error_floor = product.MIN_RELATIVE_ERROR * np.pi / 2
    sign_code_squared_error = np.pi / 2 - 1
    assert (relative_errors**2).mean() - error_floor**2 < sign_code_squared_error


@pytest.mark.parametrize("codec_name", ["sq", "flat", "pq"])
def test_filtered_out_rows_are_not_candidates_and_do_not_lower_the_limit(codec_name):
    vectors = make_clustered_vectors(1000, 20)
    queries = make_clustered_vectors(5, 20, seed=1)
    encoded = EncodedVectors(vectors, np.arange(1000) % 3, codec_name=codec_name)
    # The bitmap is shorter than the row range; rows beyond it do not match.
    match_mask = np.random.default_rng(0).random(800) < 0.1
    subset = ScanSubset(np.packbits(match_mask, bitorder="little"))
    parameters = ScanParameters(5, np.inf, 6.0, 3.0)

    results = encoded.scan_cells(queries, [range(3)] * 5, parameters, subset)

    matching_rows = np.flatnonzero(match_mask)
    match_distances = compute_distances("l2", queries, vectors[matching_rows])
    for result, distances in zip(results, match_distances, strict=True):
        nearest_rows = matching_rows[np.argsort(distances)[:5]]
        assert set(nearest_rows) <= set(result.rows) <= set(matching_rows)
