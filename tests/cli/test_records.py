"""The `load`, `search`, `delete` and `export` commands."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers.datasets import make_clustered_vectors, make_collinear_vectors

import shardivf
from shardivf.dataio import source


def read_all_batches(index_directory):
    """Return the ids, the vector bytes and the metadata of each batch of a scan."""
    with shardivf.open(index_directory) as index:
        return [
            (records.ids.tolist(), records.vectors.tobytes(), records.metadata)
            for records in index.scan()
        ]


def write_hdf5(path, distance):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.update({"train": np.eye(2), "test": np.eye(2)})
        file.attrs["distance"] = distance


def test_rows_without_ids_are_numbered_after_the_largest_id_and_are_searchable(cli):
    _, vectors = make_collinear_vectors(5)
    np.save("a.npy", vectors)
    np.save("queries.npy", [[3, 0], [0.25, 0]])
    assert "Loaded 10 records" in cli.run_command("load index a.npy a.npy")
    assert cli.get_json("delete index 0 1 5 99") == {"deleted": 3, "count": 7}
    assert cli.get_json("load index queries.npy")["count"] == 9

    json_lines = cli.run_command("search index queries.npy -k 2 --json").splitlines()
    assert [json.loads(line) for line in json_lines] == [
        {"ids": [3, 8], "distances": [0, 0]},
        {"ids": [11, 6], "distances": [0, 0.5625]},
    ]
    table_lines = cli.run_command("search index queries.npy -k 1").splitlines()
    assert [line.split() for line in table_lines] == [
        ["query", "rank", "id", "distance"],
        ["0", "1", "3", "0"],
        ["1", "1", "11", "0"],
    ]


@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl", "OUT.JSONL.GZ"])
@pytest.mark.parametrize(
    "ids",
    [["1", "007", "[bold]x[/] \x1b[31m\u202e:smile:"], [0, 2**53 + 1, 2**63 - 1]],
    ids=["strings", "integers"],
)
def test_export_and_load_preserve_the_records(cli, name, ids):
    vectors = make_clustered_vectors(3, 7) * np.float32([[1e-30], [1], [1e10]])
    metadata = [
        {"id": 1, "vector": [1.5], "metadata": {"n": 2**64 - 1}},
        {},
        {"none": None, "text": "é\u2028\n", "x": 1.0},
    ]
    with shardivf.open("index") as index:
        index.upsert(ids, vectors, metadata)
    assert "3 records" in cli.run_command(f"export index {name}")
    cli.run_command(f"load copy {name}")
    assert read_all_batches("copy") == read_all_batches("index")
    assert "already exists" in cli.get_error(f"export index {name}")


def test_export_supports_filters_npy_files_and_empty_results(cli):
    ids, vectors = make_collinear_vectors(5)
    with shardivf.open("index") as index:
        index.upsert(ids, vectors, [{"n": number} for number in range(5)])
    cli.run_command("""export index subset.npy --where '{"n": {"$gt": 2}}'""")
    assert np.load("subset.npy").tolist() == [[3, 0], [4, 0]]
    cli.run_command("""export index empty.parquet --where '{"n": 9}'""")
    assert "Loaded 0 records" in cli.run_command("load index empty.parquet")
    assert sorted(os.listdir()) == ["empty.parquet", "index", "subset.npy"]


@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl", "out.jsonl.gz"])
@pytest.mark.parametrize("metric", ["l2", "cosine", "ip"])
def test_export_and_load_preserve_the_metric(cli, name, metric):
    with shardivf.open("index", metric=metric) as index:
        index.upsert([1, 2], [[1, 0], [0, 1]], [{"day": "01/02/2016"}, {}])
    cli.run_command(f"export index {name}")
    assert f"Metric: {metric}" in cli.run_command(f"load copy {name}")
    assert read_all_batches("copy") == read_all_batches("index")
    assert cli.get_json(f"load other {name} --metric ip")["metric"] == "ip"


def test_unknown_or_conflicting_metrics_require_the_metric_option(cli):
    write_hdf5("hamming.h5", "hamming")
    write_hdf5("angular.h5", np.bytes_("Angular"))
    write_hdf5("dot.h5", "dot")
    assert re.search("'hamming'.*--metric", cli.get_error("load index hamming.h5"))
    conflict_message = cli.get_error("load index angular.h5 dot.h5")
    assert re.search("cosine in angular.h5.*--metric", conflict_message)
    assert not os.path.exists("index")

    assert "Metric: l2" in cli.run_command("load index hamming.h5 --metric l2")
    assert len(cli.run_command("search index hamming.h5 --json").splitlines()) == 2
    assert "Metric: l2" in cli.run_command("load index angular.h5")
    assert "declares the metric cosine" in cli.stderr


@pytest.mark.parametrize(
    ("name", "content"), [("a.jsonl", ""), ("a.csv", "id,x,y\n"), ("a.json", "[]")]
)
def test_load_of_a_file_without_records_fails_and_creates_no_index(cli, name, content):
    Path(name).write_text(content)
    assert re.search("empty|no records", cli.get_error(f"load index {name} --metric ip"))
    assert os.listdir() == [name]


def test_load_reads_a_directory_of_parquet_parts(cli):
    frame = pd.DataFrame({"id": [7, 8], "vector": [[1.0, 0], [0, 1.0]], "year": [2021, 2020]})
    frame.to_parquet("parts", partition_cols=["year"])
    assert "Loaded 2 records" in cli.run_command("load index parts/")
    with shardivf.open("index") as index:
        assert index.get([7, 8]).metadata == [{"year": 2021}, {"year": 2020}]


def test_ambiguous_dates_fail_a_load_but_not_a_search(cli):
    Path("a.csv").write_text("id,v0,v1,day,zip\n1,0.5,0.25,01/02/2016,10115\n")
    assert "--date-order dmy or --date-order mdy" in cli.get_error("load index a.csv")
    assert "date_order must be" in cli.get_error("load index a.csv --date-order dym")
    cli.run_command("load index a.csv --date-order mdy --text-columns zip")
    hits = cli.get_json("search index a.csv --metadata")
    assert hits["metadata"] == [{"day": "2016-01-02", "zip": "10115"}]


def test_failed_load_prints_options_that_resume_it_without_duplicates(cli, monkeypatch):
    monkeypatch.setattr(source, "BATCH_BYTES", 80)
    vectors = make_collinear_vectors(50)[1] + 1
    np.save("first.npy", vectors[:15])
    invalid_vectors = vectors[15:].copy()
    invalid_vectors[23] = 0
    np.save("second.npy", invalid_vectors)

    message = cli.get_error("load index first.npy second.npy --metric cosine")
    assert re.search(
        r"second.npy, row 23: the vector is a zero.* Loaded 35 records.* from second.npy onward",
        message,
    )

    np.save("second.npy", vectors[15:])
    resume_options = message[message.index("--skip") :]
    # The second run shows that the options are idempotent.
    for _ in range(2):
        cli.run_command(f"load index second.npy {resume_options}")
    assert read_all_batches("index") == [(list(range(50)), vectors.tobytes(), [{}] * 50)]
    assert "15 of them replaced" in cli.stderr
