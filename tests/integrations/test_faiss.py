"""The migration script in docs/faiss.md, run against Faiss."""

import re
from pathlib import Path

import numpy as np
import pytest

import shardivf

faiss = pytest.importorskip("faiss")

DOCUMENTATION_PAGE = Path(__file__).parents[2] / "docs" / "faiss.md"
VECTORS = np.random.default_rng(0).normal(size=(1600, 16)).astype(np.float32)
SEQUENTIAL_IDS = np.arange(len(VECTORS))
CUSTOM_IDS = np.random.default_rng(1).permutation(len(VECTORS)) * 19 + 2**40


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_source(description, ids=SEQUENTIAL_IDS, metric=faiss.METRIC_L2):
    source = faiss.index_factory(VECTORS.shape[1], description, metric)
    source.train(VECTORS)
    if ids is SEQUENTIAL_IDS:
        source.add(VECTORS)
    else:
        source.add_with_ids(VECTORS, ids)
    return source


def run_migration(source):
    faiss.write_index(source, "products.faiss")
    (script,) = re.findall(r"```python\n(.*?)```", DOCUMENTATION_PAGE.read_text(), re.DOTALL)
    exec(script, {})


def assert_migrated(ids, vectors, tolerance=0.0, metric="l2"):
    with shardivf.open("products") as index:
        records = index.get(ids)
        assert (len(index), index.metric) == (len(ids), metric)
    assert records.ids.tolist() == ids.tolist()
    np.testing.assert_allclose(records.vectors, vectors, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("faiss_metric", "metric"), [(faiss.METRIC_L2, "l2"), (faiss.METRIC_INNER_PRODUCT, "ip")]
)
@pytest.mark.parametrize(
    ("description", "ids", "tolerance"),
    [
        ("Flat", SEQUENTIAL_IDS, 0),
        ("HNSW8", SEQUENTIAL_IDS, 0),
        ("IVF8,Flat", SEQUENTIAL_IDS, 0),
        ("IVF8,Flat", CUSTOM_IDS, 0),
        ("IVF8_HNSW8,SQ8", CUSTOM_IDS, 0.03),
        ("IDMap,Flat", CUSTOM_IDS, 0),
        ("IDMap2,HNSW8", CUSTOM_IDS, 0),
        ("IDMap,IVF8,Flat", CUSTOM_IDS, 0),
        ("RR16,PCA16,IVF8,Flat", CUSTOM_IDS, 1e-4),
        ("PCAW16,Flat", SEQUENTIAL_IDS, 1e-4),
        ("Pad20,OPQ4,IVF8,Flat", CUSTOM_IDS, 1e-4),
        ("IDMap2,RR16,Flat", CUSTOM_IDS, 1e-4),
        ("PCA8,IVF8,PQ4x4fs,RFlat", SEQUENTIAL_IDS, 0),
        ("IDMap,IVF8,PQ4x4fs,RFlat", CUSTOM_IDS, 0),
        ("IVF8,PQ4x4fs,Refine(SQfp16)", SEQUENTIAL_IDS, 0.003),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_migration_keeps_ids_vectors_and_metric(description, ids, tolerance, faiss_metric, metric):
    run_migration(build_source(description, ids, faiss_metric))
    assert_migrated(ids, VECTORS, tolerance, metric)


@pytest.mark.parametrize(
    "description", ["IVF8,Flat", "RR16,IVF8,Flat", "IDMap,Flat", "IDMap2,Flat"]
)
@pytest.mark.parametrize("remaining_count", [3, 1000])
def test_migration_omits_removed_ids(description, remaining_count):
    source = build_source(description, CUSTOM_IDS)
    source.remove_ids(CUSTOM_IDS[:-remaining_count])
    run_migration(source)
    assert_migrated(CUSTOM_IDS[-remaining_count:], VECTORS[-remaining_count:], 1e-4)


@pytest.mark.parametrize("description", ["IVF8,PQ8x4", "IVF8,PQ8x4fs", "IVF8,PQ8x4fsr"])
def test_migration_of_quantized_index_stores_approximations(description):
    run_migration(build_source(description, CUSTOM_IDS))
    with shardivf.open("products") as index:
        squared_error = np.square(index.get(CUSTOM_IDS).vectors - VECTORS).mean()
    assert squared_error < 0.2  # The vector of another id would give about 2.


def test_migration_of_reduced_dimensions_stores_the_projection():
    source = build_source("PCA8,Flat")
    run_migration(source)
    assert_migrated(SEQUENTIAL_IDS, source.reconstruct_n(0, source.ntotal), 1e-4)


def test_id_map_corrupted_by_removal_from_ivf_raises():
    source = build_source("IDMap,IVF8,Flat", CUSTOM_IDS)
    source.remove_ids(CUSTOM_IDS[:100])
    with pytest.raises(IndexError):
        run_migration(source)


def test_migration_of_empty_index_creates_an_empty_index():
    source = build_source("IVF8,Flat")
    source.reset()
    run_migration(source)
    with shardivf.open("products") as index:
        assert (len(index), index.dim) == (0, 16)


@pytest.mark.parametrize(
    ("description", "ids", "metric", "error_type"),
    [
        ("Flat", SEQUENTIAL_IDS, faiss.METRIC_L1, KeyError),
        ("ITQ16,Flat", SEQUENTIAL_IDS, faiss.METRIC_L2, RuntimeError),
        ("IVF8,RaBitQfs", CUSTOM_IDS, faiss.METRIC_L2, TypeError),
        ("IVF8,Flat", SEQUENTIAL_IDS // 2, faiss.METRIC_L2, shardivf.DuplicateIdError),
        ("IDMap,Flat", SEQUENTIAL_IDS - 5, faiss.METRIC_L2, shardivf.InvalidInputError),
    ],
    ids=[
        "other metric",
        "irreversible transform",
        "undecodable codes",
        "repeated id",
        "negative id",
    ],
)
def test_unsupported_index_writes_no_record(description, ids, metric, error_type):
    with pytest.raises(error_type):
        run_migration(build_source(description, ids, metric))
    with shardivf.open("products") as index:
        assert len(index) == 0
