"""Variants of text files yield the same records, or an error that names the line and the cause."""

import csv
import gzip
import json
import re

import pandas as pd
import pytest
from helpers.datasets import read_file_contents

import shardivf
from shardivf.dataio import source

IDS = ["007", "b", "é c"]
VECTORS = [[0.5, -1.25, 2.0], [3.0, 4.5, 0.125], [6.5, 7.0, 8.25]]
METADATA = [
    {"year": 1999, "title": "One, two; three"},
    {"title": 'Say "hi"\nagain'},
    {"year": 2021, "title": "x"},
]
# This frame has one column per dimension.
WIDE_FRAME = pd.DataFrame(
    {"id": IDS} | {f"v{dimension}": [row[dimension] for row in VECTORS] for dimension in range(3)}
)
METADATA_FRAME = WIDE_FRAME.assign(
    year=pd.array([1999, None, 2021], "Int64"), title=[fields["title"] for fields in METADATA]
)
LIST_FRAME = pd.DataFrame({"ID": IDS, "Embedding": VECTORS})
STANDARD_CSV = WIDE_FRAME.to_csv(index=False)
HEADERLESS_CSV = WIDE_FRAME.to_csv(index=False, header=False)
SEMICOLON_CSV = WIDE_FRAME.to_csv(index=False, sep=";", decimal=",")
HEADERLESS_LIST_CSV = LIST_FRAME.to_csv(index=False, header=False)
EXCEL_CSV = ("Embeddings,,,\n,,,\n" + STANDARD_CSV + ",,,\n").replace("\n", "\r\n")
JSON_LINES = "".join(
    json.dumps({"id": record_id, "values": vector}) + "\n"
    for record_id, vector in zip(IDS, VECTORS, strict=True)
)
GLOVE_TEXT = "".join(
    f"{record_id} {' '.join(map(str, vector))} \n"
    for record_id, vector in zip(IDS, VECTORS, strict=True)
)
# These rows extend past the sample of schema inference.
LONG_CSV_BODY = "".join(f"{row_index},0.5,1.5\n" for row_index in range(1200))


def write_file(directory, name, content):
    """Write the string or bytes `content`, compressed if `name` ends in .gz. Return the path."""
    data = content.encode() if isinstance(content, str) else content
    if name.lower().endswith(".gz"):
        data = gzip.compress(data)
    path = directory / name
    path.write_bytes(data)
    return path


FILES_WITH_IDS = {
    "standard.csv": STANDARD_CSV,
    "no header.csv": HEADERLESS_CSV,
    "pandas index.csv": WIDE_FRAME.to_csv(),
    "pandas index twice.csv": WIDE_FRAME.rename_axis("Unnamed: 0").reset_index().to_csv(),
    "ids as the index.csv": pd.DataFrame(VECTORS, IDS).to_csv(),
    "numbers as names.csv": pd.DataFrame(VECTORS, IDS).to_csv(index_label="name_id"),
    "ids last.csv": WIDE_FRAME[["v0", "v1", "v2", "id"]].to_csv(index=False),
    "Français É.CSV": SEMICOLON_CSV.upper().replace("B;", "b;").replace("É C", "é c"),
    "no header and commas.csv": WIDE_FRAME.to_csv(index=False, header=False, sep=";", decimal=","),
    "quoted commas.csv": WIDE_FRAME.to_csv(index=False, decimal=","),
    "excel.csv": EXCEL_CSV.encode("utf-8-sig"),
    "byte-order mark and no header.csv": HEADERLESS_CSV.encode("utf-8-sig"),
    "sep line.csv": "sep=|\n" + STANDARD_CSV.replace(",", "|"),
    "titles.csv": "Export of 2024, run 7\n\nBy the night job\n" + STANDARD_CSV,
    "title and no header.csv": "Export\n" + HEADERLESS_CSV,
    "blank lines.csv": "\n" + STANDARD_CSV.replace("\n", "\n\n  \n"),
    "old mac.csv": STANDARD_CSV.replace("\n", "\r"),
    "spaces and trailing commas.csv": STANDARD_CSV.replace(",", ", ").replace("\n", ",\n"),
    "all quoted.csv": WIDE_FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "r.csv": STANDARD_CSV.replace("id,", ""),
    "unicode text.txt": WIDE_FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
    "a.tsv.GZ": WIDE_FRAME.to_csv(index=False, sep="\t"),
    "lists.csv": LIST_FRAME.to_csv(index=False),
    "numpy lists.csv": LIST_FRAME.to_csv(index=False).replace(", ", "  "),
    "postgres.tsv": LIST_FRAME.to_csv(index=False, header=False, sep="\t").replace(", ", ","),
    "postgres arrays.csv": HEADERLESS_LIST_CSV.replace("[", "{").replace("]", "}"),
    "a.jsonl": JSON_LINES,
    "windows.JSON": ("\n" + JSON_LINES).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "powershell.ndjson": JSON_LINES.encode("utf-16"),
    "a.jsonl.gz": JSON_LINES,
    "numbers as text.jsonl": re.sub(r"(-?\d+\.\d+)", r'"\1"', JSON_LINES),
    "pandas.jsonl": WIDE_FRAME.to_json(orient="records", lines=True),
    "array.json": LIST_FRAME.to_json(orient="records", indent=2),
    "glove.txt": GLOVE_TEXT,
    "word2vec.vec.gz": "3 3\n" + GLOVE_TEXT.replace("\n", "\r\n"),
}


@pytest.mark.parametrize("name", FILES_WITH_IDS)
def test_format_variant_yields_the_same_records(tmp_path, name):
    path = write_file(tmp_path, name, FILES_WITH_IDS[name])
    assert read_file_contents(path) == (IDS, VECTORS, [{}] * 3)


FILES_WITHOUT_IDS = {
    "pandas.csv": pd.DataFrame(VECTORS).to_csv(),
    "no index.csv": pd.DataFrame(VECTORS).to_csv(index=False),
    "no header.csv": pd.DataFrame(VECTORS).to_csv(index=False, header=False),
    "xyz.csv": pd.DataFrame(VECTORS, columns=list("xyz")).to_csv(),
    "savetxt.txt": pd.DataFrame(VECTORS).to_csv(
        index=False, header=False, sep=" ", float_format="%.18e"
    ),
    "savetxt with a header.txt": "# x y z\n"
    + "".join(f"{x:6.3f} {y:6.3f} {z:6.3f}\n" for x, y, z in VECTORS),
    "one column.csv": LIST_FRAME["Embedding"].to_csv(index=False),
    "unquoted lists.csv": "".join(f"{vector}\n" for vector in VECTORS),
    "vectors.jsonl": "".join(f"{vector}\n" for vector in VECTORS),
    "matrix.json": json.dumps(VECTORS),
}


@pytest.mark.parametrize("name", FILES_WITHOUT_IDS)
def test_rows_without_ids_are_numbered(tmp_path, name):
    path = write_file(tmp_path, name, FILES_WITHOUT_IDS[name])
    assert read_file_contents(path, first_id=5) == ([5, 6, 7], VECTORS, [{}] * 3)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", METADATA_FRAME.to_csv()),
        ("a.csv", METADATA_FRAME.to_csv(index=False, sep=";", decimal=",")),
        ("a.csv", WIDE_FRAME.assign(metadata=list(map(json.dumps, METADATA))).to_csv(index=False)),
        ("a.jsonl", METADATA_FRAME.to_json(orient="records", lines=True)),
        ("a.jsonl", LIST_FRAME.assign(metadata=METADATA).to_json(orient="records", lines=True)),
    ],
    ids=range(5),
)
def test_remaining_columns_become_typed_metadata(tmp_path, name, content):
    assert read_file_contents(write_file(tmp_path, name, content)) == (IDS, VECTORS, METADATA)


@pytest.mark.parametrize(
    ("content", "options", "ids", "vectors", "metadata"),
    [
        ("id,x,y\n5,1,2\n9,3,4\n", {}, [5, 9], [[1, 2], [3, 4]], [{}, {}]),
        ("id,x,y\n5,1,2\n9,3,4\n", {"string_ids": True}, ["5", "9"], [[1, 2], [3, 4]], [{}, {}]),
        ("007,1,2\n12,3,4\n", {}, ["007", "12"], [[1, 2], [3, 4]], [{}, {}]),
        ("5,1,2\n9,3,4\n", {"ids": "1"}, [5, 9], [[1, 2], [3, 4]], [{}, {}]),
        ("5,1,2\n9,3,4\n", {"ids": False}, [0, 1], [[5, 1, 2], [9, 3, 4]], [{}, {}]),
        ("5,1,2\n5,3,4\n", {}, [0, 1], [[5, 1, 2], [5, 3, 4]], [{}, {}]),
        ('5,"[1,2]"\n9,"[3,4]"\n', {}, [5, 9], [[1, 2], [3, 4]], [{}, {}]),
        (
            "doc_id,x,y,zip\n5,1,2,01067\n5,3,4,10115\n",
            {},
            [0, 1],
            [[1, 2], [3, 4]],
            [{"doc_id": 5, "zip": "01067"}, {"doc_id": 5, "zip": "10115"}],
        ),
        (
            "sku,x,y,n\n5,1,2,7\n9,3,4,8\n",
            {"ids": "SKU", "vectors": "x:y"},
            [5, 9],
            [[1, 2], [3, 4]],
            [{"n": 7}, {"n": 8}],
        ),
        ("0,1\n3,4\n", {"header": True}, [0], [[3, 4]], [{}]),
        ("id,d2,d10,d1\n9007199254740993,2,3,1\n", {}, [2**53 + 1], [[1, 2, 3]], [{}]),
        ("id,x,y\n", {}, [], [], []),
    ],
    ids=range(12),
)
def test_ids_are_preserved_and_never_used_as_dimensions(
    tmp_path, content, options, ids, vectors, metadata
):
    path = write_file(tmp_path, "a.csv", content)
    assert read_file_contents(path, **options) == (ids, vectors, metadata)


@pytest.mark.parametrize(
    "row",
    [
        '1,0.5,2,"1,234.5","1,234"',
        "1.0,0.5,2,1234.5,1234",
        "1,0;0,5;2;1.234,5;1.234",
        "1;0,5;2;1\xa0234,5;1 234",
    ],
)
def test_numbers_are_parsed_with_the_inferred_decimal_separator(tmp_path, row):
    header = "id;v0;v1;price;count" if ";" in row else "id,v0,v1,price,count"
    path = write_file(tmp_path, "a.csv", f"{header}\n{row}\n")
    assert read_file_contents(path) == ([1], [[0.5, 2]], [{"price": 1234.5, "count": 1234}])


@pytest.mark.parametrize(
    ("name", "content", "expected_values"),
    [
        (
            "a.csv",
            'id,t,emb\n1,"a | 2021 | b","[0.5,0.25]"\n2,"c | 2022 | d","[1.5,2]"\n',
            ["a | 2021 | b", "c | 2022 | d"],
        ),
        ("a.csv", "id,v0,v1,t\n1,0.5,0.25,3;4\n2,1.5,2,5;6\n", ["3;4", "5;6"]),
        ("a.csv", 'emb,id,t\n"[0.5,0.25]",1,NA\n"[1.5,2]",2,7\n', [None, 7]),
        ("a.csv", "id,V,V.1,t\n1,0.5,0.25,NA\n2,1.5,2,DE\n", ["NA", "DE"]),
        ("a.csv", "id,1,2\n1,0.5,0.25\n2e+00,1.5,2\n", [None, None]),
        ("a.csv", "id;v0;v1;t\n1;0,500;0,250;1,234\n2;1,500;2,000;2,000\n", [1.234, 2]),
        ("a.tsv", "1\t[0.5,0.25]\t\\N\n2\t[1.5,2]\t2020\n", [None, 2020]),
        ("a.tsv", 'id\tt\temb\n1\t"Hi\t[0.5,0.25]\n2\tbye"\t[1.5,2]\n', ['"Hi', 'bye"']),
        ("a.txt", "id v0 v1\n1 0.5 0.25\n2 1.5 2\n", [None, None]),
        ("a.jsonl", '{"id": 1.0, "v": [0.5, 0.25]}\n{"id": 2.0, "v": [1.5, 2]}\n', [None, None]),
    ],
    ids=range(10),
)
def test_text_and_null_metadata_do_not_affect_schema_inference(
    tmp_path, name, content, expected_values
):
    ids, vectors, metadata = read_file_contents(write_file(tmp_path, name, content))
    assert (ids, vectors) == ([1, 2], [[0.5, 0.25], [1.5, 2]])
    assert [next(iter(fields.values()), None) for fields in metadata] == expected_values


def test_word2vec_token_can_be_a_comma_or_a_number_or_contain_spaces(tmp_path):
    path = write_file(tmp_path, "a.txt", ", 0.5 1.5\n2010 2.5 3\n. . . 4 5\nthe 6 7\n")
    assert read_file_contents(path)[:2] == (
        [",", "2010", ". . .", "the"],
        [[0.5, 1.5], [2.5, 3], [4, 5], [6, 7]],
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "5,0.5,1.5\n9,2.5,3.5\n", "no header.*--ids 1 or --no-ids"),
        ("a.csv", "0,1\n3,4\n", "--header or --no-header"),
        ("a.csv", "sku,x,y\n5,0.5,1.5\n9,2.5,3.5\n", "'sku'.*--vectors"),
        ("a.csv", "user_id,item_id,x,y\n5,6,0.5,1.5\n9,7,2.5,3.5\n", "'user_id' 'item_id'.*--ids"),
        ("a.csv", 'a,b\n"[1,2]","[3,4]"\n', "'a' 'b'.*--vectors"),
        ("a.csv", STANDARD_CSV.replace("\n", "\n,m,m,m\n", 1), "two header rows"),
        ("a.csv", STANDARD_CSV.replace("4.5", '"1,234"'), "line 3: '1,234' is not a number"),
        ("a.csv", "id,v0,v1\na,,\nb,0.5,0.25\nc,0.5,0.25\n", "line 2: a value is missing"),
        ("a.csv", "1,2,3\n0.5,0.25,0.1\n", "--header or --no-header"),
        ("a.csv", "word,0,1\na,5,2\n", "--header or --no-header"),
        ("a.csv", 'id,ada,top1,top2,top3\n1,"[0.5,0.25]",1,2,3\n', "'ada' 'top1'.*--vectors"),
        ("a.csv", "id,x,y,z,s1,s2\n1,0.5,0.5,0.5,0.5,0.5\n", "'x' 'y' 'z'.*--vectors"),
        ("a.csv", "i,x,y\n10,0.5,0.25\n20,0.5,0.25\n", "'i'.*--vectors"),
        ("a.csv", "V1,V2,V3\n101,0.1,0.2\n205,0.1,0.2\n", "'V1'.*--ids V1"),
        ("a.csv", "10,0.5,0.25\n10,0.75,0.25\n11,0.1,0.2\n", "--ids 1"),
        ("a.csv", "1.0,0.5,0.25\n2.0,0.75,0.25\n3.0,0.1,0.2\n", "--ids 1"),
        ("a.csv", "id,x,y\n1.23457E+15,1,2\n", "line 2: .*rounded by a spreadsheet"),
        ("a.json", WIDE_FRAME.to_json(), "orient='records'"),
        ("a.csv", "a,NA,NA\nb,0.5,0.25\nc,0.5,0.25\n", "line 1: 'NA' is not a number"),
        ("a.csv", 'id,emb\na,\nb,"[1,2]"\nc,"[1,2]"\n', "line 2: the vector is missing"),
        ("a.csv", "id,price,x,y\n1,9.99,0.5,0.25\n", "'price'.*--vectors"),
        ("a.csv", STANDARD_CSV + "Total,10,10.25,10.375\n", "line 5: .*row of totals"),
        ("a.csv", "name,city\nx,y\n", "no vectors"),
        ("a.csv", STANDARD_CSV.encode("cp1252"), "not UTF-8.*--encoding"),
        (
            "a.csv",
            ("id,x,y\n" + LONG_CSV_BODY + "é,1,2\n").encode("cp1252"),
            "not UTF-8.*--encoding",
        ),
        ("a.csv", STANDARD_CSV.replace("4.5", "four"), "line 3: 'four' is not a number"),
        ("a.csv", HEADERLESS_CSV.replace("-1.25", "#N/A"), "line 1: '#N/A' is not a number"),
        ("a.csv", STANDARD_CSV.replace("4.5", ""), "line 3: a value is missing"),
        ("a.csv", STANDARD_CSV.replace("4.5", "nan"), "line 3: the vector contains NaN"),
        ("a.csv", STANDARD_CSV.replace("b,", ","), "line 3: the id is missing"),
        ("a.csv", HEADERLESS_CSV.replace(",2.0", ""), "line 1: the row has 3 columns"),
        (
            "a.csv",
            "Title\n\n" + METADATA_FRAME.to_csv(index=False) + "\nd,1,2\n",
            "line 9: the row has 3 columns",
        ),
        (
            "a.csv",
            "id,x,y\n" + LONG_CSV_BODY + "007,1,2\n",
            "line 1202: the id '007'.*--string-ids",
        ),
        (
            "a.csv",
            LIST_FRAME.to_csv(index=False).replace(", 8.25", ""),
            "line 4: the vector has 2 dimensions",
        ),
        ("a.jsonl", "\n" + JSON_LINES.replace("4.5", "NaN"), "line 3: the vector contains NaN"),
        (
            "a.jsonl",
            JSON_LINES.replace("4.5", "1e999"),
            "line 2: the vector contains NaN or infinity",
        ),
        ("a.jsonl", JSON_LINES.replace("4.5", '"x"'), "line 2: 'x' is not a number"),
        (
            "a.jsonl",
            JSON_LINES.replace('"b"', "2"),
            "line 2: the id must be a string, like the earlier",
        ),
        ("a.jsonl", '{"id": 1, "v": [null, 0.5]}\n', "line 1: the vector contains NaN"),
        ("a.jsonl", '{"id": 1, "v": ["N/A", 0.5]}\n', "line 1: 'N/A' is not a number"),
        ("a.jsonl", JSON_LINES[:-5], "line 3: the line is not one JSON value"),
        ("a.jsonl", JSON_LINES + '{"id": "d"}\n', "line 4: the vector is missing"),
        ("a.txt", GLOVE_TEXT + "d 1.5 2.5\n", "line 4: "),
        ("a.txt", GLOVE_TEXT + "d 0.5 1.5 2.5 3.5\n", "line 4: the vector has more than 3"),
        ("a.vec", "4 3\n" + GLOVE_TEXT, "declares 4 vectors, but the file has 3"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_invalid_or_ambiguous_file_error_names_the_line_or_the_required_option(
    tmp_path, name, content, message
):
    with pytest.raises(shardivf.InvalidInputError, match=rf"{name}\b.*{message}"):
        read_file_contents(write_file(tmp_path, name, content))


@pytest.mark.parametrize("batch_bytes", [4000, 1 << 20])
def test_duplicate_in_an_inferred_id_column_is_an_error(tmp_path, monkeypatch, batch_bytes):
    monkeypatch.setattr(source, "BATCH_BYTES", batch_bytes)
    with pytest.raises(shardivf.InvalidInputError, match=r"line 1202: .*duplicate.*--no-ids"):
        read_file_contents(
            write_file(tmp_path, "a.csv", "doc_id,x,y\n" + LONG_CSV_BODY + "7,1,2\n")
        )


def test_encoding_option_overrides_utf8(tmp_path):
    path = write_file(tmp_path, "a.csv", STANDARD_CSV.encode("cp1252"))
    assert read_file_contents(path, encoding="cp1252")[0] == IDS


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_batches_after_the_sample_use_the_inferred_schema(tmp_path, monkeypatch, name):
    monkeypatch.setattr(source, "BATCH_BYTES", 20_000)
    row_count = 3 * source.SAMPLE_ROW_COUNT
    labels = [7] * (row_count - 1) + ["late"]
    frame = pd.DataFrame(
        {"id": range(row_count), "v0": 0.5, "v1": range(row_count), "note": labels}
    )
    content = frame.to_csv() if name == "a.csv" else frame.to_json(orient="records", lines=True)
    path = write_file(tmp_path, name, content)

    ids, vectors, metadata = read_file_contents(path, skip=5)

    assert ids == list(range(5, row_count))
    assert vectors == [[0.5, row_index] for row_index in range(5, row_count)]
    assert metadata[-2:] == [{"note": 7}, {"note": "late"}]
    assert len(list(shardivf.read(path))) > 2


@pytest.mark.parametrize("name", ["standard.csv", "a.jsonl", "glove.txt"])
def test_share_read_is_available_before_and_after_iteration(tmp_path, name):
    reader = shardivf.read(write_file(tmp_path, name, FILES_WITH_IDS[name]))
    assert 0 <= reader.share_read <= 1
    list(reader)
    assert reader.share_read == 1
