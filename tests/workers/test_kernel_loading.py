"""Kernels are compiled once per build, are loaded from the cache afterward, and never on a call."""

import ast
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from helpers.processes import get_output, start_script

import shardivf
import shardivf_workers
from shardivf_workers import kernel_cache
from shardivf_workers.kernels.runtime import jit
from shardivf_workers.kernels.storage import hash_table

LOAD_KERNELS_SOURCE = """
    from shardivf_workers.kernels.runtime import jit
    from shardivf_workers.kernels.storage import hash_table
    jit.load_kernels()
    print(sum(hash_table.find_rows.stats.cache_hits.values()))
"""
ENTRY_NAME = "shardivf_workers.kernels.storage.hash_table.find_rows.kernel"


class LoadResult(NamedTuple):
    is_cache_hit: bool
    has_logged_compilation: bool


COMPILED = LoadResult(is_cache_hit=False, has_logged_compilation=True)
CACHED = LoadResult(is_cache_hit=True, has_logged_compilation=False)


def load_in_subprocess(**variables):
    """Load `find_rows` in a new process that has these additional environment variables."""
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    with start_script(LOAD_KERNELS_SOURCE, env=environment) as process:
        stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    return LoadResult(stdout.strip() == "1", "compiling kernels" in stderr)


def find_imported_names(source_path):
    """Return the full dotted name of everything that the Python file imports."""
    names = set()
    for node in ast.walk(ast.parse(source_path.read_text())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{source_path} has a relative import"
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    return names


def test_kernels_compile_once_and_again_after_corruption(tmp_path):
    variables = {"SHARDIVF_CACHE_DIR": tmp_path, "TMPDIR": tmp_path}
    assert load_in_subprocess(**variables) == COMPILED
    assert load_in_subprocess(**variables) == CACHED
    next(tmp_path.glob(f"*/{ENTRY_NAME}")).write_bytes(b"")
    assert load_in_subprocess(**variables) == COMPILED
    assert load_in_subprocess(**variables) == CACHED


def test_kernels_are_cached_in_the_temporary_directory_when_home_is_unusable(tmp_path):
    (tmp_path / "file").touch()
    load_in_subprocess(SHARDIVF_CACHE_DIR="", XDG_CACHE_HOME=tmp_path / "file", TMPDIR=tmp_path)
    assert list(tmp_path.glob(f"shardivf-kernels-{os.geteuid()}/*/{ENTRY_NAME}"))


def test_workers_use_a_cache_that_is_not_writable(tmp_path):
    build_name = jit._compute_build_name()
    source_directory = next(
        directory / build_name
        for directory in kernel_cache._iterate_directories()
        if (directory / build_name).is_dir()
    )
    build_directory = shutil.copytree(source_directory, tmp_path / "cache" / build_name)
    build_directory.parent.chmod(0o755)
    # A directory instead of the lock file prevents writing to the cache, even by root.
    (build_directory / "lock").unlink()
    (build_directory / "lock").mkdir()
    source = """
        import shardivf
        with shardivf.open(None, workers=1) as index:
            index.upsert(7, [1])
            print(index.search([0]).ids)
    """
    variables = {"SHARDIVF_CACHE_DIR": str(build_directory.parent), "TMPDIR": str(tmp_path)}
    assert get_output(start_script(source, env=os.environ | variables)) == "[7]"
    assert not list(tmp_path.glob("shardivf-kernels-*"))


def test_source_hash_covers_relative_paths_and_contents_in_subpackages(tmp_path):
    source_path = tmp_path / "codecs/nested/scan.py"
    source_path.parent.mkdir(parents=True)
    source_path.write_text("first")
    digests = [jit.hash_source_tree(tmp_path)]
    source_path.write_text("second")
    digests.append(jit.hash_source_tree(tmp_path))
    source_path.rename(tmp_path / "codecs/scan.py")
    digests.append(jit.hash_source_tree(tmp_path))
    assert len(set(digests)) == 3

    shutil.copytree(tmp_path / "codecs", tmp_path / "moved/codecs")
    assert jit.hash_source_tree(tmp_path / "moved") == digests[2]


def test_build_name_changes_with_every_kernel_source_file(tmp_path, monkeypatch):
    original_build_name = jit._compute_build_name()
    kernel_directory = Path(shardivf_workers.__file__).parent / "kernels"
    copied_directory = shutil.copytree(kernel_directory, tmp_path / "kernels")
    monkeypatch.setattr(jit, "KERNEL_SOURCE_DIRECTORY", copied_directory)
    assert jit._compute_build_name() == original_build_name

    source_paths = list(copied_directory.rglob("*.py"))
    build_names = {original_build_name}
    for source_path in source_paths:
        source_path.write_text(source_path.read_text() + "\n")
        build_names.add(jit._compute_build_name())
    assert len(build_names) == len(source_paths) + 1


def test_kernels_import_no_project_code_that_the_build_name_omits():
    external_imports = {
        (source_path.name, name)
        for source_path in jit.KERNEL_SOURCE_DIRECTORY.rglob("*.py")
        for name in find_imported_names(source_path)
        if name.startswith("shardivf") and not name.startswith("shardivf_workers.kernels.")
    }
    # The loader uses the cache from Python, so no compiled code depends on it.
    assert external_imports == {("jit.py", "shardivf_workers.kernel_cache.KernelCache")}


def test_no_compiled_function_is_declared_outside_the_kernel_package():
    loader_name = f"{jit.__name__}.load_kernels"
    for package in (shardivf, shardivf_workers):
        for source_path in Path(package.__file__).parent.rglob("*.py"):
            if source_path.is_relative_to(jit.KERNEL_SOURCE_DIRECTORY):
                continue
            names = find_imported_names(source_path) - {loader_name}
            assert not any(name.startswith(("numba", jit.__name__)) for name in names), source_path


def test_call_with_other_types_raises_instead_of_compiling():
    with pytest.raises(TypeError, match="No matching definition"):
        hash_table.insert_rows(np.zeros(4), np.zeros(4), np.zeros(0))


def test_requests_trigger_no_compilation():
    source = """
        import numpy as np
        from numba.core import event

        import shardivf

        with (
            shardivf.open(None, metric="cosine") as index,
            event.install_recorder("numba:compile") as recorder,
        ):
            vectors = np.random.default_rng(0).random((9000, 5), np.float32)
            ids = np.arange(9000)
            vectors.flags.writeable = False
            ids.flags.writeable = False
            index.upsert(ids, vectors)
            index.delete(ids[:4000])
            index.get(ids)
            index.optimize()
            index.search(vectors[:300])
            index.search(vectors[0], exact=True)
            index.search(vectors[0], max_distance=0)
        print(len(recorder.buffer))
    """
    assert get_output(start_script(source)) == "0"
