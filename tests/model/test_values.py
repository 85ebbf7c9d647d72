"""The conversion of values that metadata, filters, file readers and LangChain share."""

import datetime
import decimal
import itertools
import subprocess
import sys
import uuid
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers.handles import HANDLE_TYPES, open_handle

import shardivf
from shardivf.model.values import coerce_to_json

NOON = datetime.datetime(2026, 3, 2, 12, tzinfo=datetime.UTC)
NAIVE_NOON = NOON.replace(tzinfo=None)
NOON_TEXT = "2026-03-02T12:00:00+00:00"
NAIVE_NOON_TEXT = "2026-03-02T12:00:00"
NOON_NANOSECONDS = int(NOON.timestamp()) * 10**9
NEW_YORK = ZoneInfo("America/New_York")
SAMPLE_UUID = uuid.UUID(int=7)

SCALARS = [
    (NOON.astimezone(NEW_YORK), NOON_TEXT),
    (datetime.datetime(2026, 11, 1, 1, 30, fold=1, tzinfo=NEW_YORK), "2026-11-01T06:30:00+00:00"),
    (pd.Timestamp(NOON).tz_convert("Asia/Kolkata"), NOON_TEXT),
    (pd.Timestamp(NOON_NANOSECONDS + 1, tz=NEW_YORK), "2026-03-02T12:00:00.000000001+00:00"),
    (
        pa.scalar(NOON_NANOSECONDS + 1, pa.timestamp("ns", "Asia/Tokyo")),
        "2026-03-02T12:00:00.000000001+00:00",
    ),
    (NAIVE_NOON, NAIVE_NOON_TEXT),
    (pd.Timestamp(NAIVE_NOON), NAIVE_NOON_TEXT),
    (pa.scalar(NAIVE_NOON), NAIVE_NOON_TEXT),
    *(
        (np.datetime64(NAIVE_NOON, unit), NAIVE_NOON_TEXT)
        for unit in ("h", "m", "s", "ms", "10ms", "us", "ns")
    ),
    *((np.datetime64("2026-01-01", unit), "2026-01-01") for unit in "YMWD"),
    *(
        (np.datetime64("1970-01-01T00:00:00.5", unit), "1970-01-01T00:00:00.500000")
        for unit in ("ms", "ps", "as")
    ),
    (np.datetime64(1, "fs"), "1970-01-01T00:00:00.000000000000001"),
    (np.array(np.datetime64(NAIVE_NOON, "ns")), NAIVE_NOON_TEXT),
    (datetime.date(987, 3, 2), "0987-03-02"),
    *(
        (pa.scalar(NOON.date(), date_type), "2026-03-02")
        for date_type in (pa.date32(), pa.date64())
    ),
    (datetime.time(9, 30), "09:30:00"),
    (pa.scalar(1, pa.time64("ns")), "00:00:00.000000001"),
    (SAMPLE_UUID, str(SAMPLE_UUID)),
    (pa.scalar(SAMPLE_UUID.bytes, pa.uuid()), str(SAMPLE_UUID)),
    (Path("docs/é.pdf"), "docs/é.pdf"),
    *((float_type(0.1), 0.1) for float_type in (np.float16, np.float32, np.float64)),
    *((pa.scalar(float_type(0.1)), 0.1) for float_type in (np.float16, np.float32)),
    (pa.array(np.float32([0.1])).dictionary_encode()[0], 0.1),
    (np.array(0.1, np.float32), 0.1),
    (decimal.Decimal("19.99"), 19.99),
    (decimal.Decimal("2.00"), 2),
    (pa.scalar(2**63 - 1), 2**63 - 1),
    (pa.scalar("text"), "text"),
    (pa.scalar(True), True),
]
COLUMNS = [
    (np.float32([0.1, 2.7]), [0.1, 2.7]),
    (np.array([0.1], ">f2"), [0.1]),
    (np.ma.array(np.float32([0.1, 5]), mask=[False, True]), [0.1, None]),
    (np.ma.array([1, 5], mask=[False, True]), [1, None]),
    (np.array([NAIVE_NOON, "NaT"], "datetime64[ns]"), [NAIVE_NOON_TEXT, None]),
    *(
        (pd.Series([0.1, None], dtype=dtype), [0.1, None])
        for dtype in ("float32", "Float32", "float32[pyarrow]", "object")
    ),
    (pd.Series([0.1, None], dtype="float32").astype("category"), [0.1, None]),
    (pd.array([2**63 - 1, None], "Int64"), [2**63 - 1, None]),
    (pd.Series(["a", None]), ["a", None]),
    (pd.DatetimeIndex([NOON, None]).tz_convert(NEW_YORK), [NOON_TEXT, None]),
    (pl.Series([0.1, None], dtype=pl.Float32), [0.1, None]),
    (pl.Series([2**63 - 1, None]), [2**63 - 1, None]),
    (pl.Series([NOON, None]).dt.convert_time_zone("Asia/Tokyo"), [NOON_TEXT, None]),
    (pl.Series([NOON_NANOSECONDS + 1]).cast(pl.Datetime("ns")), ["2026-03-02T12:00:00.000000001"]),
    (pl.Series([NOON.date(), None]), ["2026-03-02", None]),
    (pl.Series([datetime.time(9, 30), None]), ["09:30:00", None]),
    (pa.chunked_array([[0.1], [None]], pa.float32()), [0.1, None]),
    (pa.array([NOON, None], pa.timestamp("ms", "Asia/Tokyo")), [NOON_TEXT, None]),
]
NESTED_VALUES = [
    (np.float32([[0.1], [0.2]]), [[0.1], [0.2]]),
    (pl.Series([[0.1], None], dtype=pl.List(pl.Float32)), [[0.1], None]),
    (pl.Series([{"x": 0.1}, None], dtype=pl.Struct({"x": pl.Float32})), [{"x": 0.1}, None]),
    (pa.scalar({"x": [0.1, None]}, pa.struct({"x": pa.list_(pa.float32())})), {"x": [0.1, None]}),
    (pa.scalar([("x", 0.1)], pa.map_(pa.string(), pa.float32())), {"x": 0.1}),
    (pa.scalar([0.1], pa.large_list(pa.float32())), [0.1]),
    (pa.scalar([0.1], pa.list_(pa.float32(), 1)), [0.1]),
    ({"at": (NOON, pd.NaT)}, {"at": [NOON_TEXT, None]}),
]
MISSING_VALUES = [
    None,
    pd.NA,
    pd.NaT,
    np.datetime64("NaT", "ns"),
    np.timedelta64("NaT", "s"),
    np.ma.masked,
    pa.scalar(None),
    pa.scalar(None, pa.int64()),
    pa.scalar(None, pa.list_(pa.int64())),
    pa.scalar(None, pa.struct({"x": pa.int64()})),
]
OUT_OF_RANGE_DATES = [
    datetime.datetime.max.replace(tzinfo=NEW_YORK),
    datetime.datetime.min.replace(tzinfo=ZoneInfo("Asia/Tokyo")),
    np.datetime64("10000-01-01"),
    np.datetime64("-0001-01-01"),
    pd.Timestamp(np.datetime64("20000-01-01", "s")),
    pa.scalar(10**9, pa.date32()),
    pa.scalar(10**15, pa.timestamp("s", "UTC")),
]


@pytest.mark.parametrize(("value", "expected"), SCALARS + COLUMNS + NESTED_VALUES)
def test_coercion_returns_json_types(value, expected):
    assert repr(coerce_to_json(value)) == repr(expected)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *(
            (number, None)
            for number in (
                np.nan,
                np.float32("inf"),
                decimal.Decimal("sNaN"),
                decimal.Decimal("-inf"),
            )
        ),
        (b"\x01\xff", "01ff"),
        ({1: {"b", "a"}}, {"1": ["a", "b"]}),
        (datetime.timedelta(seconds=90), "0:01:30"),
        (pd.Timedelta(seconds=90), "0:01:30"),
        (np.timedelta64(90 * 10**9, "ns"), "0:01:30"),
        (pa.scalar(90, pa.duration("s")), "0:01:30"),
        (np.timedelta64(1, "ns"), "1 nanoseconds"),
        (1 + 2j, "(1+2j)"),
    ],
)
def test_coercion_accepts_values_without_a_json_type(value, expected):
    assert coerce_to_json(value) == expected


def test_coercion_rejects_a_cycle():
    cycle = []
    cycle.extend([cycle, cycle])
    with pytest.raises(shardivf.InvalidInputError, match="nested more than 64"):
        coerce_to_json(cycle)


def test_text_order_is_time_order_across_precisions():
    offsets = [-1, 0, 1, 999, 1000, 1001, 10**6, 10**8, 10**8 + 1, 10**9 - 1, 10**9]
    for time_zone in (None, NEW_YORK):
        texts = [
            coerce_to_json(pd.Timestamp(NOON_NANOSECONDS + offset, tz=time_zone))
            for offset in offsets
        ]
        assert all(earlier < later for earlier, later in itertools.pairwise(texts))


def test_conversion_imports_no_data_frame_library():
    script = (
        "import datetime, sys, numpy, shardivf.model.values\n"
        "shardivf.model.values.coerce_to_json([datetime.datetime.now(), numpy.ones(2), object()])\n"
        "print({'pandas', 'polars', 'pyarrow'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.fixture
def index(open_index):
    index = open_index()
    index.upsert(["a", "b"], [[1, 0], [2, 0]], [{"x": "first"}, {"x": "other"}])
    return index


@pytest.mark.parametrize(("value", "expected"), SCALARS + COLUMNS + NESTED_VALUES)
def test_metadata_is_converted(index, value, expected):
    index.set_metadata("a", {"x": value, "nested": [{"x": value}]})
    assert repr(index.get("a").metadata) == repr([{"x": expected, "nested": [{"x": expected}]}])


@pytest.mark.parametrize(("value", "expected"), SCALARS)
def test_operand_is_converted(index, value, expected):
    index.set_metadata("a", {"x": expected})
    conditions = [
        value,
        {"$eq": value},
        {"$in": [value]},
        {"$ne": value},
        {"$nin": (value,)},
        {"$not": value},
    ]
    matches = [
        index.search([0, 0], where={"x": condition}).ids.tolist() for condition in conditions
    ]
    assert matches == [["a"]] * 3 + [["b"]] * 3


@pytest.mark.parametrize(("column", "expected"), COLUMNS)
def test_column_of_operands_is_converted(index, column, expected):
    for value in expected:
        index.set_metadata("a", {"x": value})
        assert index.search([0, 0], where={"x": {"$in": column}}).ids.tolist() == ["a"]
    with pytest.raises(shardivf.InvalidInputError, match=r"use \$in"):
        index.count({"x": column})


def test_instants_compare_in_time_order_across_zones(open_index):
    index = open_index()
    zones = ["Asia/Tokyo", "America/New_York", "UTC", "Pacific/Honolulu"]
    offsets = [-1, 0, 1, 1000]
    instants = [
        pd.Timestamp(NOON_NANOSECONDS + offset, tz=zone)
        for offset, zone in zip(offsets, zones, strict=True)
    ]
    index.upsert(range(4), np.eye(4), [{"at": instant} for instant in instants])
    for operand in (NOON_TEXT, NOON.astimezone(NEW_YORK)):
        counts = [index.count({"at": {operator: operand}}) for operator in ("$lt", "$eq", "$gt")]
        assert counts == [1, 1, 2]


@pytest.mark.parametrize("column_type", [pa.array, pl.Series, pd.Series])
def test_column_of_dicts_is_metadata(index, column_type):
    index.set_metadata(["a", "b"], column_type([{"at": NOON}, None]))
    assert index.get(["a", "b"]).metadata == [{"at": NOON_TEXT}, {}]


@pytest.mark.parametrize("missing", MISSING_VALUES, ids=repr)
def test_missing_value_is_none_in_metadata_and_filters(index, missing):
    index.upsert(["a", "c"], [[1, 0], [3, 0]], [{"x": missing, "list": [1, missing]}, missing])
    index.upsert("d", [4, 0], missing)
    assert index.get(["a", "c", "d"]).metadata == [{"x": None, "list": [1, None]}, {}, {}]
    for condition in (missing, {"$eq": missing}, {"$in": [5, missing]}):
        assert index.search([0, 0], where={"x": condition}).ids.tolist() == ["a"]
    assert index.count({"x": {"$ne": missing}}) == 3


@pytest.mark.parametrize("missing", MISSING_VALUES, ids=repr)
@pytest.mark.filterwarnings("ignore:.*masked element")
def test_missing_value_is_rejected_where_none_is(index, missing):
    calls = [
        ("row 1 is missing", lambda: index.upsert(["c", missing], [[3, 0], [4, 0]])),
        ("row 0 is missing", lambda: index.delete([missing, "a"])),
        ("row 0 is missing", lambda: missing in index),
        ("row 1 of exclude is missing", lambda: index.search([0, 0], exclude=["a", missing])),
        ("row 1", lambda: index.upsert(["c", "d"], [[3.0, 0.0], missing])),
        ("row 1", lambda: index.upsert(["c", "d"], [[3.0, 0.0], [4.0, missing]])),
        ("must be a number or a string", lambda: index.delete(where={"x": {"$gt": missing}})),
        ("must be a list of values", lambda: index.delete(where={"x": {"$nin": missing}})),
        ("metadata must be a list", lambda: index.set_metadata("a", missing)),
        ("ids|missing", lambda: index.delete(missing)),
        ("queries", lambda: index.search(missing)),
    ]
    for message, call in calls:
        with pytest.raises(shardivf.InvalidInputError, match=message):
            call()
    assert len(index) == 2


@pytest.mark.parametrize("value", OUT_OF_RANGE_DATES, ids=range(len(OUT_OF_RANGE_DATES)))
def test_date_outside_four_digit_years_is_rejected(index, value):
    with pytest.raises(
        shardivf.InvalidInputError, match=r"row 0 of metadata, at \['x'\], .* years 1 to 9999"
    ):
        index.set_metadata("a", {"x": value})
    with pytest.raises(
        shardivf.InvalidInputError, match=r"where\['x'\]\['\$lt'\] .* years 1 to 9999"
    ):
        index.count({"x": {"$lt": value}})


@pytest.mark.parametrize("handle_type", HANDLE_TYPES)
def test_uuid_and_path_are_ids_in_every_method(handle_type, tmp_path):
    path = Path("docs/a.pdf")
    with open_handle(handle_type, str(tmp_path / "index")) as index:
        index.insert([SAMPLE_UUID, path, "text"], [[1, 0], [2, 0], [3, 0]])
        for id in (SAMPLE_UUID, path):
            assert id in index
            assert index.set_metadata(id, {"owner": id}) == 1
            assert index.get(id).ids.tolist() == [str(id)]
            assert index.count({"$id": id, "owner": {"$in": {id}}}) == 1
            assert str(id) not in index.search([0, 0], exclude=id).ids
        hits = index.search([[1, 0], [2, 0]], 1, exclude=[[SAMPLE_UUID], [path, "text"]])
        assert hits.ids.tolist() == [[str(path)], [str(SAMPLE_UUID)]]
        assert index.delete({SAMPLE_UUID, path}) == 2


@pytest.mark.parametrize(
    "ids",
    [
        np.array([SAMPLE_UUID]),
        pd.Series([SAMPLE_UUID]),
        pl.Series([SAMPLE_UUID], dtype=pl.Object),
        pa.array([SAMPLE_UUID.bytes], pa.uuid()),
        pd.Series(pd.arrays.ArrowExtensionArray(pa.array([SAMPLE_UUID.bytes], pa.uuid()))),
        pa.scalar(str(SAMPLE_UUID)),
    ],
    ids=["NumPy", "pandas", "Polars", "Arrow", "pandas on Arrow", "Arrow scalar"],
)
def test_column_of_uuids_is_a_list_of_ids(index, ids):
    index.upsert(ids, [[0, 0]])
    assert index.search([0, 0], 1).ids.tolist() == [str(SAMPLE_UUID)]
    assert index.search([0, 0], 1, exclude=ids).ids.tolist() == ["a"]
    assert index.delete(ids) == 1
