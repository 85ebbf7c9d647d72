"""The `stats`, `tune` and `optimize` commands."""

import os
import re

import numpy as np
from helpers.datasets import make_clustered_vectors

import shardivf


def test_optimize_runs_the_maintenance_that_load_leaves_pending(cli, no_background_maintenance):
    np.save("a.npy", make_clustered_vectors(12_000, 48, cluster_count=4000, separation=1))
    cli.run_command("load index a.npy")
    assert cli.get_json("stats index")["copies"] == 1

    result = cli.get_json("optimize index")

    stats = cli.get_json("stats index")
    assert result == {"nlist": stats["nlist"], "copies": stats["copies"]}
    assert stats["copies"] > 1
    assert "no shardivf index" in cli.get_error("optimize elsewhere")


def test_stats_draws_a_histogram_and_tune_draws_the_recall_curve(cli):
    np.save("a.npy", make_clustered_vectors(5000, 8))
    cli.run_command("load index a.npy")
    with shardivf.open("index") as index:
        index.optimize()

    stats = cli.get_json("stats index")
    assert stats["dim"] == 8
    assert stats["largest_id"] == 4999
    assert sum(stats["cell_sizes"]) == 5000 * stats["copies"]
    histogram_pattern = r"entries +cells.*\n +[\d,]+ to [\d,]+ +\d+ +[█▏▎▍▌▋▊▉]"
    assert re.search(histogram_pattern, cli.run_command("stats index"))

    curve = cli.get_json("tune index a.npy --plot curve.png")
    assert curve["knee"] in curve["nprobe"]
    assert os.path.getsize("curve.png") > 1000
    assert re.search(r"knee +\d+ .* 0\.\d+ +█", cli.run_command("tune index"))
