"""The files that are replaced atomically: the settings, the manifest and the checkpoint.

docs/format.md specifies their layout. The `name` of each field is its on-disk key, which is part of
that format. The field types and the `_validate_*` functions are the schema that loading enforces.
"""

import itertools
import struct
import zlib
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardivf.common import owner_file
from shardivf.common.filesystem import TEMPORARY_SUFFIX, Directory, translate_storage_errors
from shardivf.errors import CorruptionError, StorageError
from shardivf.model.limits import MAX_COPIES, MAX_FRAME_COUNT, MAX_NORM
from shardivf.model.options import Options
from shardivf.storage.log_segment import parse_segment_numbers
from shardivf.storage.settings import Settings
from shardivf_workers.serialization import decode_message, encode_message

FORMAT_VERSION = 1
SETTINGS_FILE = "settings"
MANIFEST_FILE = "manifest"
CHECKPOINT_FILE = "checkpoint"

# A directory that contains only these names counts as empty.
_IGNORED_FILE_NAMES = {
    SETTINGS_FILE + TEMPORARY_SUFFIX,
    MANIFEST_FILE + TEMPORARY_SUFFIX,
    owner_file.OWNER_FILE,
    owner_file.KEYS_DIRECTORY,
    owner_file.SOCKET_DIRECTORY,
    "lost+found",
    ".DS_Store",
    ".gitkeep",
    ".gitignore",
}
_MAGIC = b"shardivf"
# The magic bytes, the CRC-32 of everything after that checksum, and the format version.
_HEADER = struct.Struct("<8sII")
_VERSION_OFFSET = _HEADER.size - 4
# The exclusive limit on the magnitude of a stored float32.
_MAX_FLOAT_MAGNITUDE = 2 * MAX_NORM

# A frame number, a frame count or a segment number.
type SequenceNumber = Annotated[int, msgspec.Meta(ge=0, lt=MAX_FRAME_COUNT)]


class ManifestEntry(NamedTuple):
    """A segment of the log. It is stored by position, so the field order must not change."""

    segment_number: SequenceNumber
    first_frame: SequenceNumber


class Manifest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The segments of the log, and the facts that must outlive the frames that compaction drops.

    Attributes:
        metric: A second copy of the setting, for salvage.
        dim: The dimension, or None before the first upsert.
        has_string_ids: Whether the ids are strings, or None before the first upsert.
        frame_count: A lower bound on the number of frames ever committed.
        segments: The segments, oldest first.
    """

    metric: str = msgspec.field(name="metric")
    dim: int | None = msgspec.field(default=None, name="dim")
    has_string_ids: bool | None = msgspec.field(default=None, name="is_named")
    frame_count: SequenceNumber = msgspec.field(default=0, name="frames")
    segments: list[ManifestEntry] = msgspec.field(default_factory=list, name="segments")


class Checkpoint(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The IVF index after the first `frame_count` frames. Without it, the cells are retrained.

    `shardivf.ivf.checkpoint` defines and validates the contents of `cell_counters`, `parameters`
    and `recall_model`.

    Attributes:
        centroids: Shape (nlist, dim).
        fixed_centroids: The user's centroids, of the same shape, or None.
        ids: The internal id of each record.
        cells: The cells of each record, shape (len(ids), copies), padded with -1.
        cell_counters: Columns of shape (nlist,), by name.
        queries: Always written empty. Opening an index erases any that an earlier release stored.
    """

    frame_count: SequenceNumber = msgspec.field(name="frames")
    codec: str = msgspec.field(name="codec")
    centroids: NDArray[np.float32] = msgspec.field(name="centroids")
    fixed_centroids: NDArray[np.float32] | None = msgspec.field(name="given")
    ids: NDArray[np.int64] = msgspec.field(name="ids")
    cells: NDArray[np.int32] = msgspec.field(name="cells")
    cell_counters: dict[str, NDArray[np.float32]] = msgspec.field(name="history")
    parameters: dict[str, Any] = msgspec.field(name="regime")
    recall_model: Any = msgspec.field(name="guide")
    queries: NDArray[np.float32] = msgspec.field(name="queries")


type MetadataFile = Settings | Manifest | Checkpoint

_FILE_NAMES: dict[type, str] = {
    Settings: SETTINGS_FILE,
    Manifest: MANIFEST_FILE,
    Checkpoint: CHECKPOINT_FILE,
}


def encode_metadata_file(content: MetadataFile) -> bytes:
    # `msgspec.to_builtins` is not used because `encode_message` must receive the arrays themselves.
    keys = content.__struct_encode_fields__
    values_by_key = dict(zip(keys, msgspec.structs.astuple(content), strict=True))
    checksummed_data = FORMAT_VERSION.to_bytes(4, "little") + encode_message(values_by_key)
    return _MAGIC + zlib.crc32(checksummed_data).to_bytes(4, "little") + checksummed_data


def save_metadata_file(directory: Directory, content: MetadataFile) -> None:
    """Atomically and durably replace the file for the type of `content`."""
    file_name = _FILE_NAMES[type(content)]
    with translate_storage_errors(f"write {directory.get_path(file_name)}"):
        directory.replace_file(file_name, encode_metadata_file(content))


def has_index(directory: Directory) -> bool:
    """Return whether `directory` contains an index, or False if a new one may be created in it.

    Raises `StorageError` if it contains unrelated files and no index.
    """
    with translate_storage_errors(f"read {directory.path}"):
        names = [name for name in directory.list_names() if name not in _IGNORED_FILE_NAMES]
        # The lock file of an index is always empty.
        if owner_file.LOCK_FILE in names and not directory.get_file_size(owner_file.LOCK_FILE):
            names.remove(owner_file.LOCK_FILE)
        has_settings = _has_magic(directory, SETTINGS_FILE)
        has_manifest = _has_magic(directory, MANIFEST_FILE)
    if not names:
        return False
    if not (has_settings or has_manifest or parse_segment_numbers(names)):
        raise StorageError(
            f"{directory.path} contains {names[0]!r} but no shardivf index; "
            "choose a new or empty directory"
        )
    if names == [MANIFEST_FILE]:
        # The manifest is written first, so an interrupted creation leaves one without segments.
        return bool(load_manifest(directory).segments)
    return True


def _has_magic(directory: Directory, file_name: str) -> bool:
    data = directory.read_file(file_name)
    return data is not None and data.startswith(_MAGIC)


def load_settings(directory: Directory) -> Settings:
    return _load_file(directory, Settings, _validate_settings)


def load_manifest(directory: Directory) -> Manifest:
    return _load_file(directory, Manifest, _validate_manifest)


def load_checkpoint(directory: Directory) -> Checkpoint:
    return _load_file(directory, Checkpoint, _validate_checkpoint)


def _load_file[Content: MetadataFile](
    directory: Directory, content_type: type[Content], validate: Callable[[Content], None]
) -> Content:
    """Read, decode and validate the file for `content_type`.

    Raises:
        CorruptionError: The file is missing, fails its checksum or violates the schema.
        StorageError: The file cannot be read, or has a newer format.
    """
    file_name = _FILE_NAMES[content_type]
    path = directory.get_path(file_name)
    with translate_storage_errors(f"read {path}"):
        data = directory.read_file(file_name)
    if data is None:
        raise CorruptionError.from_site(path, 0, "is missing")
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise CorruptionError.from_site(path, 0, "is corrupt")
    _, checksum, version = _HEADER.unpack_from(data)
    if zlib.crc32(memoryview(data)[_VERSION_OFFSET:]) != checksum:
        raise CorruptionError.from_site(path, len(_MAGIC), "fails the checksum")
    if version > FORMAT_VERSION:
        raise StorageError(
            f"{path} has format {version}, and this version reads up to {FORMAT_VERSION}; "
            "upgrade shardivf"
        )
    try:
        values_by_key = decode_message([memoryview(data)[_HEADER.size :]], trusted=False)
        content = msgspec.convert(values_by_key, content_type)
        validate(content)
    except ValueError as error:
        raise CorruptionError.from_site(path, _HEADER.size, "has invalid contents") from error
    return content


def _validate_settings(settings: Settings) -> None:
    if settings.centroids is not None:
        _validate_array("centroids", settings.centroids, np.float32, (settings.nlist, settings.dim))
    # `Options` enforces the documented limits of each option.
    Options(
        dim=settings.dim,
        metric=settings.metric,
        nlist=settings.nlist,
        centroids=settings.centroids,
        recall=settings.recall,
        copies=settings.copies,
        codec=settings.codec,
    )
    # `code_size` is validated separately because it stays stored when the codec changes.
    Options(codec="pq", code_size=settings.code_size)


def _validate_manifest(manifest: Manifest) -> None:
    Options(dim=manifest.dim, metric=manifest.metric)
    if (manifest.dim is None) != (manifest.has_string_ids is None):
        raise ValueError("dim and has_string_ids must both be set, or both be None")
    for earlier, later in itertools.pairwise(manifest.segments):
        if later.segment_number <= earlier.segment_number:
            raise ValueError("segment numbers must increase")
        if later.first_frame < earlier.first_frame:
            raise ValueError("the first frame numbers of the segments must not decrease")


def _validate_checkpoint(checkpoint: Checkpoint) -> None:
    _validate_array("centroids", checkpoint.centroids, np.float32, (None, None))
    if not checkpoint.centroids.size:
        raise ValueError("centroids must not be empty")
    nlist, dim = checkpoint.centroids.shape
    if checkpoint.fixed_centroids is not None:
        _validate_array("fixed_centroids", checkpoint.fixed_centroids, np.float32, (nlist, dim))
    _validate_array("ids", checkpoint.ids, np.int64, (None,))
    _validate_array("cells", checkpoint.cells, np.int32, (len(checkpoint.ids), None))
    _validate_cells(checkpoint.cells, nlist)
    for name, column in checkpoint.cell_counters.items():
        _validate_array(name, column, np.float32, (nlist,))
    _validate_array("queries", checkpoint.queries, np.float32, (None, None))
    if len(checkpoint.queries) and checkpoint.queries.shape[1] != dim:
        raise ValueError(f"queries must have dimension {dim}")


def _validate_cells(cells: NDArray[np.int32], nlist: int) -> None:
    if not 1 <= cells.shape[1] <= MAX_COPIES:
        raise ValueError(f"cells must have 1 to {MAX_COPIES} columns")
    if cells.min(initial=0) < -1 or cells.max(initial=0) >= nlist:
        raise ValueError(f"cells must be from -1 to {nlist - 1}")
    for first_column, second_column in itertools.combinations(cells.T, 2):
        if ((first_column == second_column) & (first_column >= 0)).any():
            raise ValueError("a record is assigned to the same cell twice")


def _validate_array(
    name: str, array: NDArray[Any], dtype: type, shape: tuple[int | None, ...]
) -> None:
    """Check the dtype, the shape and the range of floats. None in `shape` matches any length."""
    if array.dtype != dtype or array.ndim != len(shape):
        raise ValueError(f"{name} must be a {len(shape)}-dimensional array of {dtype.__name__}")
    for expected_length, length in zip(shape, array.shape, strict=True):
        if expected_length not in (None, length):
            raise ValueError(f"{name} has shape {array.shape}, expected {shape}")
    if dtype is np.float32:
        # NaN fails these comparisons too.
        min_value = array.min(initial=0)
        max_value = array.max(initial=0)
        if not (min_value > -_MAX_FLOAT_MAGNITUDE and max_value < _MAX_FLOAT_MAGNITUDE):
            raise ValueError(f"{name} must have magnitudes below {_MAX_FLOAT_MAGNITUDE:g}")
