"""A writer and a reader that detect torn, stale or partial results, in threads or in processes.

Each writer owns a group of records that are spread over all cells. In each round it moves the
whole group in one batch, and then inserts and deletes a group of transient records. The last
coordinate of a vector identifies the writer, and the one before it identifies the round.
"""

import numpy as np

from helpers.datasets import make_clustered_vectors

GROUP_SIZE = 40
DIM = 8
# The number of records that no writer modifies.
BACKGROUND_ROW_COUNT = 5000
WRITER_COUNT = 2
# A vector stores its round number divided by this power of two, which is exact in float32.
ROUND_DIVISOR = 1024


def load_initial_records(index):
    """Insert the background records, and every writer's group as of round 0."""
    index.upsert(range(BACKGROUND_ROW_COUNT), make_clustered_vectors(BACKGROUND_ROW_COUNT, DIM))
    for writer_index in range(WRITER_COUNT):
        index.upsert(get_group_ids(writer_index), make_group_vectors(writer_index, 0))


def get_group_ids(writer_index, transient=False):
    first_id = (writer_index + 1) * 10**6
    if transient:
        first_id += 1000
    return first_id + np.arange(GROUP_SIZE)


def make_group_vectors(writer_index, round_number):
    vectors = make_clustered_vectors(GROUP_SIZE, DIM, seed=round_number + 1)
    vectors[:, -1] = writer_index
    vectors[:, -2] = round_number / ROUND_DIVISOR
    return vectors


def search_all_records(index, **options):
    """Return the squared norm of every record by id, from a single search at the origin."""
    max_row_count = BACKGROUND_ROW_COUNT + 2 * WRITER_COUNT * GROUP_SIZE
    hits = index.search(np.zeros(DIM), max_row_count, **options)
    assert len(set(hits.ids.tolist())) == len(hits.ids)
    assert (hits.ids < BACKGROUND_ROW_COUNT).sum() == BACKGROUND_ROW_COUNT
    return dict(zip(hits.ids.tolist(), hits.distances.tolist(), strict=True))


def run_writer(index, writer_index, round_count):
    """Write `round_count` rounds, and check that each write is visible as soon as it returns."""
    transient_ids = get_group_ids(writer_index, transient=True)
    for round_number in range(1, round_count + 1):
        index.upsert(get_group_ids(writer_index), make_group_vectors(writer_index, round_number))
        index.insert(transient_ids, make_group_vectors(writer_index, round_number))
        assert set(transient_ids.tolist()) <= set(search_all_records(index))
        assert index.delete(transient_ids) == GROUP_SIZE
        assert not set(transient_ids.tolist()) & set(search_all_records(index))
    return round_count


def run_reader(index, writer_index, round_count):
    """Check that reads are atomic and monotonic, until the writer's last round is visible."""
    group_ids = get_group_ids(writer_index)
    transient_ids = get_group_ids(writer_index, transient=True)
    norms_by_round = np.array(
        [
            (make_group_vectors(writer_index, round_number).astype(float) ** 2).sum(axis=1)
            for round_number in range(round_count + 1)
        ]
    )
    latest_round = 0
    while latest_round < round_count:
        # Each unpacking fails unless the whole group belongs to exactly one round.
        (round_coordinate,) = set(index.get(group_ids).vectors[:, -2].tolist())
        norms_by_id = search_all_records(index, nprobe=3)
        group_norms = [norms_by_id[record_id] for record_id in group_ids]
        (searched_round,) = np.flatnonzero(np.isclose(norms_by_round, group_norms).all(axis=1))
        assert latest_round <= round_coordinate * ROUND_DIVISOR <= searched_round
        assert sum(record_id in norms_by_id for record_id in transient_ids) in (0, GROUP_SIZE)
        latest_round = searched_round
    return latest_round
