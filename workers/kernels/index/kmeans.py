"""The arithmetic of k-means and of cluster bisection. The assignment step uses routing instead."""

import numpy as np

from shardivf_workers.kernels.quantization.encoding import (
    MIN_MAGNITUDE,
    compute_squared_norm,
    get_normalization_factor,
)
from shardivf_workers.kernels.runtime.array_types import (
    BoolArray,
    Float32Array,
    Float32Matrix,
    Float64Array,
    Float64Matrix,
    Int32Array,
    Int64Array,
    Int64Matrix,
    ReadOnlyVectors,
)
from shardivf_workers.kernels.runtime.jit import helper, kernel
from shardivf_workers.kernels.runtime.llvm_ir import LANES
from shardivf_workers.kernels.search.candidates import bound_kth_value
from shardivf_workers.kernels.search.rerank import compute_distance, convert_query

# The number of power iterations with which a bisection estimates the principal axis.
POWER_ITERATION_COUNT = 3
# The number of 2-means iterations that refine the first split along that axis.
LLOYD_ITERATION_COUNT = 3


@kernel
def compute_centroid_distances(
    metric: int,
    vectors: ReadOnlyVectors,
    centroids: Float32Matrix,
    cells: Int32Array,
    distances: Float64Array,
) -> None:
    """Write the distance between `vectors[i]` and `centroids[cells[i]]` to `distances[i]`."""
    vector_float64 = np.empty(vectors.shape[1], np.float64)
    for i in range(len(vectors)):
        convert_query(metric, vectors[i], vector_float64)
        distances[i] = compute_distance(metric, vector_float64, centroids[cells[i]])


@kernel
def accumulate_cell_sums(
    metric: int, vectors: ReadOnlyVectors, cells: Int32Array, sums: Float64Matrix
) -> None:
    """Add `vectors[i]`, normalized under the cosine metric, to `sums[cells[i]]`."""
    vector_float64 = np.empty(vectors.shape[1], np.float64)
    for i in range(len(vectors)):
        convert_query(metric, vectors[i], vector_float64)
        cell_sum = sums[cells[i]]
        for j in range(len(vector_float64)):
            cell_sum[j] += vector_float64[j]


@kernel
def accept_seeds(
    metric: int, proposals: ReadOnlyVectors, thresholds: Float64Array, accepted: Int64Array
) -> int:
    """Accept, in order, each proposal that is farther than its threshold from all accepted ones.

    The indices of the accepted proposals are written to `accepted`, until that array is full.
    Returns their number.
    """
    proposal = np.empty(proposals.shape[1], np.float64)
    accepted_count = 0
    for i in range(len(proposals)):
        convert_query(metric, proposals[i], proposal)
        seed_index = 0
        while (
            seed_index < accepted_count
            and compute_distance(metric, proposal, proposals[accepted[seed_index]]) > thresholds[i]
        ):
            seed_index += 1
        if seed_index == accepted_count:
            accepted[accepted_count] = i
            accepted_count += 1
            if accepted_count == len(accepted):
                break
    return accepted_count


@helper
def _center_points(
    points: Float32Matrix, members: Int32Array, centered: Float32Matrix, farthest: Float32Array
) -> None:
    """Write `points[members]` minus their mean to `centered`, and its longest row to `farthest`.

    The rows are scaled so that the longest has unit length, which prevents underflow in sums.
    """
    dim = len(farthest)
    # Subtracting one member first preserves precision in a cluster that is far from the origin.
    reference = points[members[0]]
    mean = farthest  # The output array serves as working memory until the last loop.
    mean[:] = 0
    for i in range(len(members)):
        point = points[members[i]]
        target = centered[i]
        for j in range(dim):
            target[j] = point[j] - reference[j]
            mean[j] += target[j] * np.float32(1 / len(members))

    farthest_index = 0
    max_squared_norm = 0.0
    for i in range(len(members)):
        target = centered[i]
        for j in range(dim):
            target[j] -= mean[j]
        squared_norm = compute_squared_norm(target)
        if squared_norm > max_squared_norm:
            farthest_index = i
            max_squared_norm = squared_norm

    scale = np.float32(1 / (np.sqrt(max_squared_norm) + MIN_MAGNITUDE))
    for i in range(len(members)):
        target = centered[i]
        for j in range(dim):
            target[j] *= scale
    for j in range(dim):
        farthest[j] = centered[farthest_index, j]


@helper
def _project_points(points: Float32Matrix, axis: Float32Array, projections: Float32Array) -> None:
    """Write the scalar projection of each of `points` onto `axis` to `projections`."""
    inverse_norm = np.float32(1 / (np.sqrt(compute_squared_norm(axis)) + MIN_MAGNITUDE))
    for i in range(len(points)):
        point = points[i]
        dot_product = np.float32(0)
        for j in range(len(axis)):
            dot_product += point[j] * axis[j]
        projections[i] = dot_product * inverse_norm


@helper
def _compute_weighted_sum(
    points: Float32Matrix, weights: Float32Array, weighted_sum: Float32Array
) -> None:
    weighted_sum[:] = 0
    for i in range(len(points)):
        point = points[i]
        weight = weights[i]
        for j in range(len(weighted_sum)):
            weighted_sum[j] += weight * point[j]


@helper
def _compute_midpoint(projections: Float32Array, upper_mask: Float32Array) -> np.float32:
    """Return the midpoint of the mean projections of the groups that `upper_mask` marks 1 and 0.

    The points are centered, so the sum of the lower group is the negated sum of the upper group.
    """
    upper_sum = 0.0
    upper_count = 0.0
    for i in range(len(upper_mask)):
        upper_sum += projections[i] * upper_mask[i]
        upper_count += upper_mask[i]
    lower_count = len(upper_mask) - upper_count
    return np.float32(upper_sum * (1 / max(upper_count, 1) - 1 / max(lower_count, 1)) / 2)


@helper
def _clamp_threshold(
    projections: Float32Array, point_count: int, threshold: np.float32
) -> np.float32:
    """Return `threshold` clamped so that each side has a quarter of the points, if ties allow."""
    quarter = max(point_count // 4, 1)
    _, min_threshold = bound_kth_value(projections, point_count, quarter, 1)
    max_threshold, _ = bound_kth_value(projections, point_count, point_count - quarter + 1, 1)
    if max_threshold > -np.inf:
        return min(max(threshold, min_threshold), max_threshold)
    return min_threshold


@kernel
def bisect_cluster(points: Float32Matrix, members: Int32Array) -> int:
    """Partition `members`, indices into `points`, in place; return the size of the first group.

    The groups come from 2-means, initialized along the principal axis. Each has a quarter of the
    members or more, if ties allow. If all points are equal, the first group is empty.
    """
    member_count = len(members)
    dim = points.shape[1]
    centered = np.empty((member_count, dim), np.float32)
    axis = np.empty(dim, np.float32)
    projections = np.empty(member_count + LANES, np.float32)  # Padded for `bound_kth_value`.
    weights = np.empty(member_count, np.float32)
    _center_points(points, members, centered, axis)

    # Both phases set the axis to a weighted sum of the points. A power iteration weights them by
    # projection. A 2-means iteration weights the upper group by 1 and the lower group by 0.
    threshold = np.float32(0)
    for iteration in range(POWER_ITERATION_COUNT + LLOYD_ITERATION_COUNT + 1):
        _project_points(centered, axis, projections)
        if iteration < POWER_ITERATION_COUNT:
            for i in range(member_count):
                weights[i] = projections[i]
        else:
            if iteration > POWER_ITERATION_COUNT:
                threshold = _compute_midpoint(projections, weights)
            threshold = _clamp_threshold(projections, member_count, threshold)
            for i in range(member_count):
                weights[i] = projections[i] > threshold
        _compute_weighted_sum(centered, weights, axis)

    original_members = members.copy()
    first_group_end = 0
    second_group_start = member_count
    for i in range(member_count):
        members[first_group_end if weights[i] else second_group_start - 1] = original_members[i]
        first_group_end += weights[i] > 0
        second_group_start -= weights[i] == 0
    return first_group_end


@kernel
def mark_reassignment_candidates(
    metric: int,
    vectors: ReadOnlyVectors,
    centroids: Float32Matrix,
    spans: Int64Matrix,
    changed_cells: Int32Array,
    candidate_mask: BoolArray,
) -> None:
    """Set `candidate_mask[i]` to whether a changed cell is as near to `vectors[i]` as its own.

    `spans[i]` is (the vector's current cell, start, end), and the cells that it is compared with
    are `changed_cells[start:end]`.
    """
    for i in range(len(vectors)):
        vector = vectors[i]
        current = centroids[spans[i, 0]]
        factor = np.float32(get_normalization_factor(metric, vector))
        candidate_mask[i] = False
        for cell in changed_cells[spans[i, 1] : spans[i, 2]]:
            changed = centroids[cell]
            # The factored difference of the squared distances stays precise far from the origin.
            distance_reduction = np.float32(0)
            for j in range(len(vector)):
                component = vector[j] * factor
                residual_sum = (component - current[j]) + (component - changed[j])
                distance_reduction += (changed[j] - current[j]) * residual_sum
            candidate_mask[i] |= distance_reduction >= 0
