"""Validation of ids, vectors and options, through the public methods."""

import decimal

import numpy as np
import pytest
from helpers.datasets import make_collinear_vectors

import shardivf

VECTORS = np.array([[1, 2, 3], [4, 5, 6], [9, 8, 7]], np.float32)


def make_read_only_copy(array):
    array = array.copy()
    array.flags.writeable = False
    return array


class Tensor:
    """An array type of another library, which NumPy reads through `__array__`."""

    def __array__(self, dtype=None, copy=None):
        return VECTORS


def make_column_of_arrays():
    column = np.empty(3, object)
    column[:] = list(VECTORS)
    return column


ARRAY_VARIANTS = {
    **{
        dtype: VECTORS.astype(dtype)
        for dtype in ("float64", "float16", "longdouble", "uint8", "int64", ">f4", "object")
    },
    "fortran": np.asfortranarray(VECTORS),
    "strided": np.repeat(VECTORS, 2, axis=1)[:, ::2],
    "reversed": VECTORS[::-1].copy()[::-1],
    "read-only": make_read_only_copy(VECTORS),
    "misaligned": np.frombuffer(b"\0" + VECTORS.tobytes(), np.float32, offset=1).reshape(3, 3),
    "lists": VECTORS.tolist(),
    "list of arrays": list(VECTORS),
    "column of arrays": make_column_of_arrays(),
    "tensor": Tensor(),
}


@pytest.fixture(scope="module")
def index():
    with shardivf.open(None, metric="cosine") as index:
        index.upsert([0], [[1, 0]])
        yield index


@pytest.mark.parametrize("vectors", ARRAY_VARIANTS.values(), ids=ARRAY_VARIANTS)
def test_any_dtype_and_memory_layout_gives_the_same_result_and_is_not_modified(open_index, vectors):
    index = open_index(metric="cosine")
    index.upsert([0, 1, 2], vectors)
    hits = index.search(vectors, 1)
    assert hits.ids.ravel().tolist() == [0, 1, 2]
    assert hits.distances.ravel().tolist() == [0, 0, 0]
    assert index.get([0, 1, 2]).vectors.tolist() == VECTORS.tolist()
    assert [list(row) for row in np.asarray(vectors)] == VECTORS.tolist()


@pytest.mark.parametrize(
    "ids",
    [
        (0, 1, 2),
        range(3),
        iter([0, 1, 2]),
        dict.fromkeys(range(3)).keys(),
        [0, np.uint64(1), np.int8(2)],
        *(np.arange(3).astype(dtype) for dtype in ("uint64", "int8", ">i8", "object")),
        make_read_only_copy(np.arange(3)),
        np.arange(3).repeat(2)[::2],
    ],
    ids=lambda ids: f"{type(ids).__name__} {getattr(ids, 'dtype', '')}",
)
def test_ids_are_accepted_in_any_container(open_index, ids):
    index = open_index()
    index.upsert(ids, make_collinear_vectors(3)[1])
    assert index.search([0, 0]).ids.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "ids",
    [
        *(
            [1, invalid_id]
            for invalid_id in (
                -1,
                2**63,
                10**5000,
                1.5,
                2.0,
                True,
                np.True_,
                None,
                "2",
                [2],
                decimal.Decimal(2),
            )
        ),
        np.array([1, 2**63], np.uint64),
        np.array([1, -1], np.int8),
        np.ma.array([1, 2], mask=[False, True]),
    ],
    ids=range(14),
)
def test_invalid_id_is_rejected_with_its_row(index, ids):
    for call in (
        lambda: index.upsert(ids, [[1, 1], [2, 2]]),
        lambda: index.delete(ids),
        lambda: index.get(ids),
    ):
        with pytest.raises(shardivf.InvalidInputError, match="row 1"):
            call()
    assert len(index) == 1


@pytest.mark.parametrize(
    "ids", ["0", b"\0", np.zeros(1), np.zeros(1, bool), np.zeros((1, 1), int), False, 0.0]
)
def test_non_integer_value_that_resembles_an_id_deletes_nothing(index, ids):
    with pytest.raises(shardivf.InvalidInputError):
        index.delete(ids)
    assert 0 in index


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([np.nan, 0], "NaN or infinity"),
        ([0, -np.inf], "NaN or infinity"),
        ([1e15, 1e15], "norm above"),
        ([1e300, 0], "norm above"),
        ([10**400, 0], "norm above"),
        ([0, 0], "zero vector"),
        ([1], "has 1 dimensions, but row 0 has 2"),
        ([1, None], "not a vector of real numbers"),
        ([1, "2"], "not a vector of real numbers"),
        ([1, 2j], "not a vector of real numbers"),
        (None, "not a vector of real numbers"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_invalid_vector_is_rejected_with_its_row(index, row, message):
    rows = [[1, 0], row, [2, 0]]
    for call in (lambda: index.upsert([1, 2, 3], rows), lambda: index.search(rows)):
        with pytest.raises(shardivf.InvalidInputError, match=f"row 1 .*{message}"):
            call()
    assert len(index) == 1


@pytest.mark.parametrize(
    "vectors", [None, 3.0, "12", {}, [], [[]], [[[1, 2]]], [[1, 2], [3, 4]], np.ones(20_000)]
)
def test_vectors_of_the_wrong_shape_are_rejected(index, vectors):
    with pytest.raises(shardivf.InvalidInputError):
        index.upsert([1], vectors)


def test_largest_and_smallest_norms_are_accepted(open_index):
    index = open_index(metric="cosine")
    index.upsert([0, 1], [[1e15, 0], [0, 1e-44]])
    assert index.search([[1e-40, 0], [0, 1e15]], 2).distances.tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize(
    "options",
    [
        *({"k": k} for k in (0, -1, 2.0, True, None, 10**6)),
        *({"nprobe": nprobe} for nprobe in (0, 1.5, "3")),
        *({"max_distance": distance} for distance in (np.nan, "1", [1])),
        {"exact": "no"},
        *({"recall": recall} for recall in (0, -0.5, 95, np.nan, True, "0.9")),
        *({"probe_radius": radius} for radius in (np.nan, "1")),
        {"exact": True, "nprobe": 2},
        {"exact": True, "recall": 0.9},
        {"recall": 0.9, "nprobe": 2},
        {"probe_radius": 1, "recall": 0.9},
        {"probe_radius": 1, "exact": True},
    ],
    ids=str,
)
def test_invalid_search_option_is_rejected_with_its_name(index, options):
    for method in (index.search, index.explain):
        with pytest.raises(shardivf.InvalidInputError, match=next(iter(options))):
            method([1, 0], **options)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("range_search", {"queries": [1, 0], "max_distance": None}, "max_distance"),
        ("range_search", {"queries": [1, 0], "max_distance": 1, "limit": 0}, "limit"),
        ("range_search", {"queries": [1, 0, 0], "max_distance": 1}, "3 dimensions"),
        ("explain", {"query": [[1, 0], [0, 1]]}, "one query"),
        ("explain", {"query": [1, 0, 0]}, "3 dimensions"),
        ("tune", {"queries": np.empty((0, 2))}, "number of queries"),
        ("tune", {"queries": [1, 0, 0]}, "3 dimensions"),
        ("tune", {"k": 0}, "k must"),
    ],
)
def test_range_search_explain_and_tune_reject_invalid_arguments(index, method, arguments, message):
    with pytest.raises(shardivf.InvalidInputError, match=message):
        getattr(index, method)(**arguments)


@pytest.mark.parametrize(
    "options",
    [
        *({"dim": dim} for dim in (0, 2.5, 10**6)),
        {"metric": "euclidean"},
        {"workers": -1},
        {"threads": 0},
        {"nlist": 0},
        *({"recall": recall} for recall in (0, 1.01, "high")),
        *({"copies": copies} for copies in (0, 5, 1.5)),
        *({"timeout": timeout} for timeout in (0, np.nan, None)),
        *({"centroids": centroids} for centroids in ([], [[np.nan]], "many")),
        {"centroids": [[0, 0]], "metric": "cosine"},
        {"centroids": [[1, 2]], "dim": 3},
        {"nlist": 2, "centroids": [[1, 2]]},
    ],
    ids=str,
)
def test_invalid_open_option_is_rejected_before_the_directory_is_created(tmp_path, options):
    with pytest.raises(shardivf.InvalidInputError, match=next(iter(options))):
        shardivf.open(tmp_path / "new", **options)
    assert list(tmp_path.iterdir()) == []


def test_rejected_or_empty_first_write_does_not_set_the_dimension(open_index):
    index = open_index()
    with pytest.raises(ValueError, match="row 0"):
        index.upsert(1, [np.nan, 1, 2])
    index.upsert([], [])
    assert index.dim is None
    index.upsert(1, [1, 2])
    assert index.dim == 2


@pytest.mark.parametrize(
    ("name", "valid_value", "invalid_value"),
    [
        ("k", 1, 1.0),
        ("k", 1, True),
        ("k", 1, np.array([1, 1])),
        ("k", 1, np.timedelta64(1, "ns")),
        ("nprobe", 1, 1.0),
        ("recall", 1.0, True),
        ("exact", True, 1),
        ("max_distance", 1, decimal.Decimal(1)),
        ("max_distance", 1, [1]),
    ],
)
def test_cached_search_option_does_not_admit_an_equal_invalid_value(
    index, name, valid_value, invalid_value
):
    index.search([1, 0], **{name: valid_value})
    with pytest.raises(shardivf.InvalidInputError, match=f"^{name} must"):
        index.search([1, 0], **{name: invalid_value})


@pytest.mark.parametrize("exclude", [[1, -1], [1, 2**63], [1, True], [1, 2.0], [1, [2]], [1, "2"]])
def test_invalid_excluded_id_is_rejected_with_its_row(index, exclude):
    with pytest.raises(shardivf.InvalidInputError, match="row 1 of exclude"):
        index.search([1, 0], exclude=exclude)
