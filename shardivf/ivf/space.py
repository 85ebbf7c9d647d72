"""The vector space of an index (metric, rotation and codec), and encoding of vectors in it."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardivf_workers import codecs
from shardivf_workers.kernels.quantization import encoding
from shardivf_workers.kernels.quantization.encoding import CodecParameters
from shardivf_workers.kernels.runtime.array_types import (
    Float32Array,
    Float32Matrix,
    Int32Array,
    Int32Matrix,
    ReadOnlyVectors,
)

# The column of an entry that holds its row, counted from the end of the entry.
_ROW_COLUMN = encoding.TRAILER_ROW - encoding.TRAILER_WORDS


def get_centroid_bits(dim: int) -> int:
    """Return the number of bits per dimension with which the router quantizes centroids."""
    return 7 if dim <= 64 else 4


class VectorSpace:
    """How the vectors of one index are compared, rotated and quantized.

    Attributes:
        dim: The dimension of the records.
        padded_dim: The dimension of rotated vectors.
        metric: The kernels' constant for the search metric.
        assignment_metric: The metric for clustering and for assigning records to cells.
        codec_parameters: The quantizer of the posting lists.
        codec_options: The `codec` and `code_size` arguments.
        rotation_signs: The random signs that define the rotation.
    """

    def __init__(
        self,
        dim: int,
        metric: str,
        codec: str = "sq",
        code_size: int | None = None,
        high_precision: bool = False,
    ) -> None:
        self.dim = dim
        self.padded_dim = encoding.get_padded_dim(dim)
        self.metric = encoding.METRICS[metric]
        # Inner product would assign every record to the few centroids with the largest norms, so
        # an `ip` index clusters and assigns by Euclidean distance.
        self.assignment_metric = encoding.L2 if self.metric == encoding.IP else self.metric
        self.codec_parameters = codecs.create_codec_parameters(
            codec, self.metric, dim, code_size, high_precision
        )
        self.codec_options = (codec, code_size)
        self.rotation_signs = encoding.create_rotation_signs(self.padded_dim)
        self._metric_name = metric

    @cached_property
    def sq_space(self) -> VectorSpace:
        """A space with the same dimension, metric and rotation, and the default `sq` codec."""
        return VectorSpace(self.dim, self._metric_name)

    def rotate_vectors(
        self, vectors: ReadOnlyVectors, rotated_vectors: Float32Matrix | None = None
    ) -> Float32Matrix:
        """Rotate `vectors` into `rotated_vectors` or a new array, of shape (n, padded_dim)."""
        if rotated_vectors is None:
            rotated_vectors = np.empty((len(vectors), self.padded_dim), np.float32)
        encoding.rotate_vectors(vectors, self.rotation_signs, self.metric, rotated_vectors)
        return rotated_vectors

    def normalize_for_clustering(self, vectors: Float32Matrix) -> Float32Matrix:
        """Return `vectors` scaled to unit norm under `cosine`, and unchanged otherwise."""
        if self.metric != encoding.COSINE:
            return vectors
        norms = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
        return (vectors / norms).astype(np.float32)


class EncodedEntries(NamedTuple):
    """The posting list entries of a batch of vectors. Each array has one element per entry.

    Attributes:
        vector_indices: The index in the batch of the vector that the entry encodes.
        cells: The cell whose posting list receives the entry.
        words: The entries, shape (entry_count, entry_words).
        residual_norms: The distance of the vector from the cell's residual origin.
    """

    vector_indices: Int32Array
    cells: Int32Array
    words: Int32Matrix
    residual_norms: Float32Array

    def set_rows(self, rows: Int32Array) -> None:
        """Store each entry's row in its trailer. `rows` has one element per vector of the batch."""
        self.words[:, _ROW_COLUMN] = rows[self.vector_indices]


def encode_entries(
    codec_parameters: CodecParameters,
    rotated_vectors: Float32Matrix,
    assigned_cells: Int32Matrix,
    residual_origins: Float32Matrix,
) -> EncodedEntries:
    """Encode `rotated_vectors[i]` once for each cell in `assigned_cells[i]` that is not -1.

    The rows of the entries are undefined until `EncodedEntries.set_rows` is called.
    """
    is_assigned = assigned_cells >= 0
    vector_indices = np.nonzero(is_assigned)[0].astype(np.int32)
    cells = assigned_cells[is_assigned]
    words, residual_norms = codecs.encode_entries(
        codec_parameters, rotated_vectors, vector_indices, residual_origins, cells
    )
    return EncodedEntries(vector_indices, cells, words, residual_norms)
