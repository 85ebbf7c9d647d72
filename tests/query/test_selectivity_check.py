"""The size of the search among a filter's matches and a control sample."""

import numpy as np
import pytest

from shardivf.query.selectivity_check import plan_selectivity_check

ROW_COUNT = 200_000
K = 10


@pytest.mark.parametrize("selectivity", [0.999, 0.6, 0.3, 0.1, 0.01])
def test_evenly_spread_matches_nearly_always_pass_the_check(selectivity):
    rng = np.random.default_rng(0)
    is_match = rng.random(ROW_COUNT) < selectivity
    check = plan_selectivity_check(int(is_match.sum()), ROW_COUNT, K)
    bitmap = check.add_control_sample(np.packbits(is_match, bitorder="little"))
    is_admitted = np.unpackbits(bitmap, bitorder="little").astype(bool)
    assert is_admitted[is_match].all()
    assert check.neighborhood_size == pytest.approx(check.hit_count / is_admitted.mean(), rel=0.1)
    simulated_hits = rng.choice(is_match[is_admitted], (2000, check.hit_count))
    assert (simulated_hits.sum(axis=1) >= K).mean() > 0.94
    assert check.hit_count <= 4 * K
