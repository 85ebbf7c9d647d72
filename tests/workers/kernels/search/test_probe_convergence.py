import numpy as np
import pytest
from helpers.datasets import make_probes

from shardivf_workers.kernels.search.probe_convergence import (
    ConvergenceParameters,
    compute_next_nprobes,
)

CELL_COUNT = 300


def compute_reference_nprobe(cells, row_cells, hit_rows, parameters):
    """Return one query's next nprobe, before rounding and before the `max_nprobe` limit."""
    if hit_rows[-1] < 0:
        return parameters.underfilled_growth_factor * (len(cells) + 1)
    hit_ranks = sorted(
        min((cells.index(cell) for cell in row_cells[row] if cell in cells), default=len(cells))
        for row in hit_rows
    )
    required = parameters.growth_factor * hit_ranks[-1 - parameters.max_tail_hit_count]
    return max(required + 1, 1.5 * len(cells)) if required >= len(cells) else 0


@pytest.mark.parametrize(
    "parameters",
    [
        ConvergenceParameters(0, 4.0, 8, CELL_COUNT),
        ConvergenceParameters(1, 1.3, 2, 50),
        ConvergenceParameters(3, 0.0, 0, CELL_COUNT),
    ],
)
def test_nprobe_grows_if_hits_come_from_the_last_cells_or_are_too_few(parameters):
    rng = np.random.default_rng(0)
    second_cells = rng.integers(-1, CELL_COUNT, CELL_COUNT)
    row_cells = np.stack([np.arange(CELL_COUNT), second_cells], axis=1).astype(np.int32)
    probed_cells = [rng.permutation(CELL_COUNT)[: rng.integers(1, 60)].tolist() for _ in range(200)]
    hit_rows = np.int32(
        [rng.choice(cells[: rng.integers(1, len(cells) + 1)], 7) for cells in probed_cells]
    )
    hit_rows[::9, -2:] = -1
    expected = np.array(
        [
            compute_reference_nprobe(cells, row_cells, rows, parameters)
            for cells, rows in zip(probed_cells, hit_rows, strict=True)
        ]
    )

    nprobes = compute_next_nprobes(
        make_probes(probed_cells), CELL_COUNT, row_cells, hit_rows, parameters
    )

    assert (nprobes >= np.minimum(expected - 1e-9, parameters.max_nprobe)).all()
    assert (nprobes <= np.minimum(2 * expected, parameters.max_nprobe)).all()
    assert nprobes.any() == bool(parameters.growth_factor)
    assert not nprobes.all()
