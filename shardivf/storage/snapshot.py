"""Atomic creation of a new index directory from records, for a snapshot or a salvage."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable

from msgspec.structs import replace

from shardivf.common.filesystem import Directory, create_directory, translate_storage_errors
from shardivf.errors import InvalidInputError
from shardivf.storage.log import Log
from shardivf.storage.log_format import WriteBatch
from shardivf.storage.metadata_files import Checkpoint, Manifest, save_metadata_file
from shardivf.storage.settings import Settings


def raise_if_exists(path: str) -> None:
    if os.path.lexists(path):
        raise InvalidInputError(f"{path} already exists; a copy needs a new path")


def write_index_copy(
    path: str,
    settings: Settings,
    has_string_ids: bool | None,
    batches: Iterable[WriteBatch],
    checkpoint: Checkpoint | None = None,
) -> None:
    """Write `batches` to a new index at `path`, which appears only when complete and durable.

    `has_string_ids` is None for an index that never had a record. `checkpoint` must describe
    exactly the records in `batches`.
    """
    raise_if_exists(path)
    parent_path, name = os.path.split(path)
    staging_name = f".shardivf-copy-{secrets.token_hex(4)}"
    staging_path = os.path.join(parent_path, staging_name)
    with translate_storage_errors(f"write {path}"), contextlib.ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, staging_path, ignore_errors=True)
        create_directory(staging_path)
        directory = cleanup.enter_context(contextlib.closing(Directory(staging_path)))
        dim = None if has_string_ids is None else settings.dim
        manifest = Manifest(settings.metric, dim, has_string_ids)
        save_metadata_file(directory, manifest)
        save_metadata_file(directory, settings)
        log = cleanup.enter_context(contextlib.closing(Log(directory, manifest)))
        for batch in batches:
            log.append(batch)
        log.write_manifest()
        if checkpoint is not None:
            save_metadata_file(directory, replace(checkpoint, frame_count=log.frame_count))
        raise_if_exists(path)
        with contextlib.closing(Directory(parent_path)) as parent:
            parent.rename_file(staging_name, name)
