"""`probe_radius`, `max_distance`, range search, `explain` and `tune`."""

import numpy as np
import pytest
from helpers.datasets import METRICS, compute_distances, make_topic_vectors

import shardivf

DIM = 40
VECTORS = make_topic_vectors(12_000, DIM)
QUERIES = make_topic_vectors(200, DIM, seed=1)
# Each element is (metric, workers, copies).
INDEX_CONFIGURATIONS = [*((metric, 0, 1) for metric in METRICS), ("l2", 2, 3)]
# The sizes of a centroid's code, a residual origin and an entry at this dimension.
CENTROID_BYTES = 64
RESIDUAL_ORIGIN_BYTES = 4 * 48
ENTRY_BYTES = 40


@pytest.fixture(scope="module", params=INDEX_CONFIGURATIONS, ids=str)
def index(request):
    metric, worker_count, copies = request.param
    with shardivf.open(None, metric=metric, workers=worker_count, copies=copies) as index:
        # Deleting the shifted records removes their cells, which leaves gaps in the cell ids.
        index.upsert(range(15_000), np.vstack([VECTORS, VECTORS[:3000] + 50]))
        index.delete(range(12_000, 15_000))
        index.optimize()
        yield index


def test_probe_radius_selects_cells_within_it_up_to_nprobe(index):
    queries = QUERIES[:20]
    centroid_distances = compute_distances(index.metric, queries, index.centroids())
    cell_sizes = index.stats().cell_sizes
    for query, distances in zip(queries, centroid_distances, strict=True):
        # The radius lies between the 60th and the 61st nearest centroid.
        radius = np.sort(distances)[59:61].mean()
        sorted_sizes = cell_sizes[np.argsort(distances)]
        entries_within_radius = sorted_sizes[:60].sum()
        assert index.search(query, probe_radius=radius).scanned == entries_within_radius
        assert index.search(query, probe_radius=radius, nprobe=99).scanned == entries_within_radius
        assert index.search(query, probe_radius=radius, nprobe=7).scanned == sorted_sizes[:7].sum()
        assert len(set(index.search(query, 500, probe_radius=-1e9).ids.tolist())) == 500


@pytest.mark.parametrize(
    "options", [{"nprobe": 1}, {"nprobe": 9}, {"nprobe": 10**6}, {"exact": True}], ids=str
)
@pytest.mark.parametrize("k", [1, 300])
def test_explain_matches_executed_search(index, options, k):
    stats = index.stats()
    queries = QUERIES[:30]
    for query, hits in zip(queries, index.search(queries, k, **options), strict=True):
        plan = index.explain(query, k, **options)
        assert plan.entry_comparisons == hits.scanned
        assert index.search(query, k, **options).scanned == hits.scanned
        if "nprobe" in options:
            assert stats.cell_sizes[plan.cells].sum() == hits.scanned
            assert plan.bytes == (
                CENTROID_BYTES * plan.centroid_comparisons
                + RESIDUAL_ORIGIN_BYTES * len(plan.cells)
                + ENTRY_BYTES * hits.scanned
            )
            assert set(plan.workers) <= set(range(len(stats.workers)))
            assert bool(plan.workers) == bool(stats.workers)


def test_max_distance_prunes_cells_that_cannot_contain_a_match(index):
    distant_query = np.zeros(DIM)
    distant_query[-1] = -1e3
    nearest_distance = compute_distances(index.metric, [distant_query], VECTORS).min()
    max_distance = nearest_distance - (1 if index.metric == "cosine" else 1e5)
    hits = index.search(distant_query, max_distance=max_distance)
    assert len(hits) == 0
    assert hits.scanned == 0
    assert len(index.explain(distant_query, max_distance=max_distance).cells) == 0

    max_distance = np.median(index.search(QUERIES, 1).distances)
    exact_hits = index.search(QUERIES, 50, exact=True, max_distance=max_distance)
    hits = index.search(QUERIES, 50, max_distance=max_distance)
    is_underfilled = exact_hits.counts < 50
    assert np.array_equal(hits.ids[is_underfilled], exact_hits.ids[is_underfilled])
    assert hits.scanned.mean() < index.stats().cell_sizes.sum()


@pytest.mark.parametrize(("match_fraction", "max_scanned_fraction"), [(0.0005, 0.3), (0.02, 0.9)])
def test_range_search_meets_recall_target_and_respects_limit(
    index, match_fraction, max_scanned_fraction
):
    distances = compute_distances(index.metric, QUERIES, VECTORS).astype(np.float32)
    radius = np.float32(np.quantile(distances, match_fraction))
    match_masks = distances <= radius
    match_counts = match_masks.sum(axis=1)
    exact_hits = index.range_search(QUERIES, radius, exact=True)
    batch_hits = index.range_search(QUERIES, radius)
    limited_hits = index.range_search(QUERIES, radius, limit=5)

    assert np.array_equal(np.diff(exact_hits.offsets), match_counts)
    assert len(batch_hits.ids) > 0.94 * len(exact_hits.ids)
    # `scanned` is the total over all widening rounds.
    assert batch_hits.scanned.mean() < max_scanned_fraction * index.stats().cell_sizes.sum()
    for is_match, hits in zip(match_masks, batch_hits, strict=True):
        assert is_match[hits.ids].all()
        assert (np.diff(hits.distances) >= 0).all()
        assert len(set(hits.ids)) == len(hits)
    assert not batch_hits.truncated.any()
    assert np.diff(limited_hits.offsets).max() == 5
    assert np.mean(limited_hits.truncated == (match_counts > 5)) > 0.95


def test_tuning_curve_matches_searches_at_each_nprobe(index, tmp_path):
    k = 5
    curve = index.tune(QUERIES, k=k)
    expected_ids = index.search(QUERIES, k, exact=True).ids
    for nprobe, recall, scanned in zip(curve.nprobe, curve.recall, curve.scanned, strict=True):
        hits = index.search(QUERIES, k, nprobe=nprobe)
        is_true_neighbor = (hits.ids[:, :, None] == expected_ids[:, None]).any(axis=2)
        assert scanned == pytest.approx(hits.scanned.mean())
        assert recall == pytest.approx(is_true_neighbor.mean())
    assert curve.nprobe[0] == 1
    assert 1 < curve.knee < curve.nprobe[-1]
    assert curve.recall[-1] > 0.997
    # Without queries, `tune` samples held-out records.
    assert abs(index.tune(k=k).recall[0] - curve.recall[0]) < 0.1

    curve.plot(tmp_path / "curve.png")
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(shardivf.InvalidInputError, match="cannot save"):
        curve.plot(tmp_path / "missing" / "curve.png")


def test_result_reprs_are_short_tables(index):
    results_by_expected_word = {
        "queries": index.search(QUERIES, 99),
        "distance": index.search(QUERIES[0], 99),
        "truncated": index.range_search(QUERIES, 1e9, limit=20),
        "vector": index.get(range(99)),
        "bytes": index.explain(QUERIES[0]),
        "knee": index.tune(),
        "imbalance": index.stats(),
    }
    for expected_word, result in results_by_expected_word.items():
        lines = repr(result).splitlines()
        assert expected_word in repr(result)
        assert 3 < len(lines) < 20
        assert max(len(line) for line in lines) <= 80


def test_empty_index_returns_empty_results_and_rejects_tuning(open_index):
    index = open_index()
    assert index.explain([1]).comparisons == 0
    assert len(index.range_search([1], 5).ids) == 0
    assert index.stats().imbalance == 1
    assert "0 hits" in repr(index.search([1]))
    assert "records" in repr(index.stats())
    with pytest.raises(shardivf.InvalidInputError, match="empty"):
        index.tune()
