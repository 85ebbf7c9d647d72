"""Header detection and metadata types in text files, including rows after the sample."""

import csv
import gzip
import json

import pandas as pd
import pytest
from helpers.datasets import read_file_contents

import shardivf
from shardivf.dataio import source

VECTORS = [[0.5, 1.25], [2.5, 3.75], [4.5, 5.25]]
# A file with this many rows extends past the sample of schema inference.
LONG_ROW_COUNT = source.SAMPLE_ROW_COUNT + 200


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(source, "BATCH_BYTES", 20_000)


@pytest.fixture
def read_text(tmp_path):
    """Return a function that writes a file and returns its ids, vectors and metadata."""

    def read_text(content, name="a.csv", **options):
        (tmp_path / name).write_bytes(content.encode())
        return read_file_contents(tmp_path / name, **options)

    return read_text


@pytest.fixture
def read_column(read_text):
    """Return a function that writes texts as a column and returns the values that are read."""

    def read_column(texts, name="a.csv", quoting=csv.QUOTE_MINIMAL, **options):
        frame = pd.DataFrame({"id": range(len(texts)), "field": texts, "v0": 0.5, "v1": 0.25})
        if name == "a.csv":
            content = frame.to_csv(index=False, quoting=quoting)
        else:
            content = frame.to_json(orient="records", lines=True)
        return [fields.get("field") for fields in read_text(content, name, **options)[2]]

    return read_column


@pytest.mark.parametrize("options", [{}, {"header": True}])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "texts", [["a", "b", "c"], ["a", "a", "b"], ["  indented", "trailing ", "x"], ["a"]]
)
@pytest.mark.parametrize("names", [["text", "embedding"], ["embedding", "text"]])
def test_default_pandas_csv_keeps_its_header_and_rows(read_text, names, texts, delimiter, options):
    vectors = VECTORS[: len(texts)]
    content = pd.DataFrame({"text": texts, "embedding": vectors})[names].to_csv(sep=delimiter)
    assert read_text(content, **options) == (
        list(range(len(texts))),
        vectors,
        [{"text": text} for text in texts],
    )


@pytest.mark.parametrize("name", [None, "embedding"])
def test_default_pandas_series_keeps_its_rows(read_text, name):
    assert read_text(pd.Series(VECTORS, name=name).to_csv()) == ([0, 1, 2], VECTORS, [{}] * 3)


@pytest.mark.parametrize("first_row", ["a,,", "doc-1", "doc-1,,", "doc-1,0.5"])
def test_incomplete_first_record_is_not_dropped_as_a_title(read_text, first_row):
    with pytest.raises(
        shardivf.InvalidInputError, match=r"line 1|'a' has no vector|'doc-1' has no vector"
    ):
        read_text(f"{first_row}\ndoc-2,0.5,0.25\ndoc-3,1.5,0.25\n")


@pytest.mark.parametrize("first_row", ["1", "1,", "1,error", "1,[oops", "1,#REF!"])
def test_first_record_with_an_invalid_vector_is_not_parsed_as_a_header(read_text, first_row):
    with pytest.raises(shardivf.InvalidInputError, match="line 1"):
        read_text(f'{first_row}\n2,"[1,2]"\n3,"[3,4]"\n')


@pytest.mark.parametrize(
    "labels", [["3", "1", "3"], ["0", "0", "0"], ["3.0e+00", "1.0e+00", "3.0e+00"]]
)
@pytest.mark.parametrize("options", [{}, {"ids": False}])
def test_unnamed_integer_column_after_floats_is_ambiguous(read_text, labels, options):
    content = "".join(f"{x},{y},{label}\n" for (x, y), label in zip(VECTORS, labels, strict=True))
    with pytest.raises(shardivf.InvalidInputError, match="--vectors 1:2 or --vectors 1:3"):
        read_text(content, **options)
    assert read_text(content, vectors="1:2")[1:] == (
        VECTORS,
        [{"column 3": float(label)} for label in labels],
    )


@pytest.mark.parametrize(
    "missing",
    [
        "#DIV/0!",
        "#VALUE!",
        "#NAME?",
        "#¡REF!",
        "#WERT!",
        "#NV",
        "#N/D",
        "#####",
        "Err:502",
        "-",
        "None",
    ],
)
def test_spreadsheet_errors_and_placeholders_are_missing_values(read_column, missing):
    assert read_column([missing, "3.99", missing, missing]) == [None, 3.99, None, None]
    assert read_column([missing, "TRUE"]) == [None, True]
    assert read_column([missing, "21/04/2016"]) == [None, "2016-04-21"]
    assert read_column([missing, "word"]) == [missing, "word"]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["3.99", "ask us", "12"], [3.99, "ask us", 12]),
        (["$1,234.50", "-$3", "($2.50)", "4 €"], [1234.5, -3, -2.5, 4]),
        (["\u22121.5", "2.5-", "\uff11\uff12"], [-1.5, -2.5, 12]),
        # None means that the texts are returned unchanged.
        (["1984", "2012", "Dune"], None),
        (["1.5", "2.5", "2.5b"], None),
        (["3,4", "5"], None),
        (["(1)", "(2)"], None),
        (["3.11.12", "3.12.10"], None),
        (["10 20 30", "11 12 13"], None),
        (["5 stars", "4 stars"], None),
    ],
)
def test_numbers_are_converted_and_other_columns_stay_text(read_column, texts, expected):
    assert read_column(texts) == (texts if expected is None else expected)


def test_decimals_with_a_unit_require_the_text_option(read_column):
    with pytest.raises(shardivf.InvalidInputError, match=r"'1\.5 kg'.*--text-columns field"):
        read_column(["1.5 kg", "12 kg"])
    assert read_column(["1.5 kg", "12 kg"], text_columns=["Field"]) == ["1.5 kg", "12 kg"]
    with pytest.raises(shardivf.InvalidInputError, match="no column 'other'"):
        read_column(["1"], text_columns="other")


def test_quoted_text_and_ids_keep_their_whitespace(read_column, read_text):
    texts = ["  a", "b\t", ' "c" ', " d, e ", "\r\nf\n", " ", "\xa0g"]
    assert read_column(texts, quoting=csv.QUOTE_NONNUMERIC) == texts
    ids, _, metadata = read_text(
        'id,v0,v1,t\n" a",0.5,0.25, x \na,0.5,0.25," y "\n b ,0.5,0.25, "z"\n'
    )
    assert ids == [" a", "a", "b"]
    assert metadata == [{"t": "x"}, {"t": " y "}, {"t": "z"}]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@pytest.mark.parametrize(
    "texts",
    [
        ["01/02/2016", "21/04/2016"],
        ["2/1/2016", "4/21/2016"],
        ["01.02.2016", "21.04.2016"],
        ["2/1/16", "4/21/16"],
        ["2016/02/01", "2016-4-21"],
        ["1 Feb 2016", "21-APR-16"],
        ["February 1, 2016", "Thu, Apr 21, 2016"],
    ],
)
def test_unambiguous_dates_become_iso_text(read_column, texts, name):
    assert read_column(texts, name) == ["2016-02-01", "2016-04-21"]


def test_times_become_iso_text_and_offsets_are_converted_to_utc(read_column):
    conversions = {
        "2026-03-02 06:30:00-05:00": "2026-03-02T11:30:00+00:00",
        "2026-03-02T00:30:00.25+0100": "2026-03-01T23:30:00.250000+00:00",
        "2026-03-02T11:30:00.000000001Z": "2026-03-02T11:30:00.000000001+00:00",
        "2026-03-02 11:30:00+00": "2026-03-02T11:30:00+00:00",
        "2026-03-02 11:30:00 UTC": "2026-03-02T11:30:00+00:00",
        "2026-03-02 11:30": "2026-03-02T11:30:00",
        "4/21/2016 12:05 AM": "2016-04-21T00:05:00",
        "0000-00-00": "0000-00-00",
    }
    assert read_column(list(conversions)) == list(conversions.values())


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_ambiguous_dates_require_the_order(read_column, name):
    texts = ["01/02/2016", "03/03/2016"]
    with pytest.raises(
        shardivf.InvalidInputError, match=r"'field'.*'01/02/2016'.*--date-order dmy"
    ):
        read_column(texts, name)
    assert read_column(texts, name, date_order="mdy") == ["2016-01-02", "2016-03-03"]
    assert read_column(texts, name, text_columns="field") == texts
    assert read_column(texts[1:], name) == ["2016-03-03"]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_date_after_the_sample_determines_or_contradicts_the_order(read_column, name):
    values = read_column(["01/02/2016"] * LONG_ROW_COUNT + ["04/21/2016"], name)
    assert values == ["2016-01-02"] * LONG_ROW_COUNT + ["2016-04-21"]
    with pytest.raises(shardivf.InvalidInputError, match=r"line 120[12]: .*'04/21/2016'"):
        read_column(["21/04/2016"] * LONG_ROW_COUNT + ["04/21/2016"], name)


def test_date_out_of_range_in_utc_is_reported_with_its_line(read_column):
    with pytest.raises(shardivf.InvalidInputError, match=r"line 3: .*years 1 to 9999"):
        read_column(["2016-04-21", "9999-12-31T23:00:00-05:00"])


@pytest.mark.parametrize(
    ("first_text", "last_text", "expected"),
    [
        ("", "3.5", [None, 3.5]),
        ("NA", "7", [None, 7]),
        ("NA", "EU", ["NA", "EU"]),
        ("", "21/04/2016", [None, "2016-04-21"]),
        ("7", "#DIV/0!", [7, None]),
    ],
)
def test_values_after_the_sample_are_converted(read_column, first_text, last_text, expected):
    assert read_column([first_text] * LONG_ROW_COUNT + [last_text])[-2:] == expected


def test_leading_zero_after_the_sample_is_an_error(read_column):
    with pytest.raises(shardivf.InvalidInputError, match=r"line 1202: .*'01067'.*--text-columns"):
        read_column(["10115"] * LONG_ROW_COUNT + ["01067"])


def test_unnamed_column_that_is_empty_in_the_sample_is_not_dropped(read_text):
    metadata = read_text("0.5,0.25,\n" * LONG_ROW_COUNT + "0.5,0.25,note\n")[2]
    assert metadata[-2:] == [{}, {"column 3": "note"}]


def test_pandas_index_with_a_gap_after_the_sample_is_an_error(read_text):
    frame = pd.DataFrame({"v0": 0.5, "v1": 0.25}, [*range(LONG_ROW_COUNT), 5000])
    with pytest.raises(shardivf.InvalidInputError, match=r"line 1202: .*--ids '' or --no-ids"):
        read_text(frame.to_csv())
    assert read_text(frame.to_csv(), ids="")[0] == frame.index.tolist()
    concatenated = pd.concat([frame[:-1], frame[:-1]])
    assert read_text(concatenated.to_csv())[0] == list(range(2 * LONG_ROW_COUNT))


@pytest.mark.parametrize("key", ["id", "v2", "shardivf.metric"])
def test_json_key_after_the_sample_that_changes_the_schema_is_an_error(read_text, key):
    record = {"v0": 0.5, "v1": 0.25}
    lines = [json.dumps(record)] * LONG_ROW_COUNT + [json.dumps(record | {key: 1})]
    with pytest.raises(shardivf.InvalidInputError, match="line 1201"):
        read_text("\n".join(lines), "a.jsonl")


def test_spreadsheet_error_is_not_an_id(read_text):
    with pytest.raises(
        shardivf.InvalidInputError, match="line 3: the id #REF! is a spreadsheet error"
    ):
        read_text("id,v0,v1\n1,0.5,0.25\n#REF!,0.5,0.25\n")


def test_header_with_too_many_columns_is_an_error(read_text):
    with pytest.raises(shardivf.InvalidInputError, match="the header has 3 columns"):
        read_text("0,1,2\n0.5,0.25\n1.5,0.25\n", header=True)


def test_unclosed_quote_does_not_merge_records(read_text):
    with pytest.raises(shardivf.InvalidInputError, match=r"line \d: .*quote"):
        read_text('id,v0,v1,t\n1,0.5,0.25,a\n2,0.5,0.25,"b\n3,0.5,0.25,c\n')


def test_duplicate_column_names_preserve_all_values(read_text):
    content = """id,v0,v1,tag,tag,metadata\n1,0.5,0.25,a,b,"{'tag': 'c', 'n': 1}"\n"""
    _, _, metadata = read_text(content)
    assert metadata == [{"tag": "a", "tag.1": "b", "metadata.tag": "c", "n": 1}]


@pytest.mark.parametrize(
    "name", ["a.csv", "a.jsonl", "a.txt", "a.npy", "a.parquet", "a.fvecs", "a.fbin"]
)
def test_empty_file_is_an_error(read_text, name):
    with pytest.raises(shardivf.InvalidInputError, match="the file is empty"):
        read_text("", name)


@pytest.mark.parametrize("content", [b"", b" \r\n\n", b"\xef\xbb\xbf"])
def test_blank_compressed_file_is_an_error(tmp_path, content):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(content))
    with pytest.raises(shardivf.InvalidInputError, match="the file is empty"):
        shardivf.read(tmp_path / "a.csv.gz")
