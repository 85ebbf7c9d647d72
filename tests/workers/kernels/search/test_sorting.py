import numba
import numpy as np

from shardivf_workers.kernels.search import sorting


@numba.njit
def sort_indices(distances):
    """Return the indices that sort `distances`. The helpers have no Python entry points."""
    empty_scratch = np.zeros(2, np.int64)
    keys = sorting.allocate_key_buffer(empty_scratch, len(distances))
    for i in range(len(distances)):
        keys[i] = sorting.encode_key(distances[i], i)
    start = sorting.sort_keys(keys, len(distances))
    return keys[start : start + len(distances)] & 0xFFFFFFFF


def test_key_order_matches_stable_argsort():
    rng = np.random.default_rng(0)
    for key_count in (0, 1, 7, 32, 127, 128, 129, 256, 1000, 5001):
        distances = rng.integers(-200, 200, key_count).astype(np.float32) * 1e-3
        assert sort_indices(distances).tolist() == np.argsort(distances, kind="stable").tolist()
