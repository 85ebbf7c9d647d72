"""The package works when it is installed outside the checkout, as users install it.

The test environment reuses the installed dependencies, so that nothing is downloaded.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
# The directory of each package, by its installed name.
PACKAGE_DIRECTORIES = {"shardivf": "shardivf", "shardivf_workers": "workers"}
GIT_SETTINGS = {
    "user.name": "test",
    "user.email": "test@example.invalid",
    "commit.gpgsign": "false",
}
PIP_OPTIONS = ("--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed")
DEMO_OPTIONS = ("--records", 20_000, "--seconds", 0.5, "--workers", 2)


def run_command(*command, cwd=None):
    """Return the stdout of `command`, which must succeed."""
    # An inherited PYTHONPATH would take precedence over the installed package.
    environment = os.environ | {"PYTHONPATH": ""}
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, cwd=cwd, env=environment
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def create_source_repository(directory):
    """Create a Git repository with the files that are needed to build the package."""
    ignore_bytecode = shutil.ignore_patterns("__pycache__")
    for name in PACKAGE_DIRECTORIES.values():
        shutil.copytree(REPOSITORY_ROOT / name, directory / name, ignore=ignore_bytecode)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY_ROOT / name, directory)
    run_command("git", "init", cwd=directory)
    for key, value in GIT_SETTINGS.items():
        run_command("git", "config", key, value, cwd=directory)
    run_command("git", "add", ".", cwd=directory)
    run_command("git", "commit", "-m", "Test", cwd=directory)


def list_modules(directory):
    return {path.relative_to(directory) for path in directory.rglob("*.py")}


@pytest.mark.timeout(400)
def test_demo_runs_after_installation_from_a_wheel_and_from_a_git_url(tmp_path):
    source_directory = tmp_path / "source"
    create_source_repository(source_directory)
    run_command(
        sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source_directory
    )

    venv_directory = tmp_path / "environment"
    venv.create(venv_directory)
    python = venv_directory / "bin/python"
    site_packages = next(venv_directory.glob("lib/*/site-packages"))
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    # A user's own module named `workers` must not be imported instead of the worker package.
    user_directory = tmp_path / "user"
    user_directory.mkdir()
    (user_directory / "workers.py").write_text("raise SystemExit('imported the wrong module')")

    for requirement in (next(tmp_path.glob("*.whl")), f"git+{source_directory.as_uri()}"):
        run_command(python, "-m", "pip", "install", *PIP_OPTIONS, requirement)
        for package_name, directory_name in PACKAGE_DIRECTORIES.items():
            expected_modules = list_modules(source_directory / directory_name)
            assert list_modules(site_packages / package_name) == expected_modules
        assert (site_packages / "shardivf/py.typed").exists()
        source = "import shardivf_workers; print(shardivf_workers.__file__)"
        assert run_command(python, "-c", source, cwd=user_directory).startswith(str(site_packages))

        executable = venv_directory / "bin/shardivf"
        output = run_command(executable, "demo", *DEMO_OPTIONS, cwd=user_directory)
        assert all(word in output for word in ("inserts", "deletes", "searches", "p99"))
        recall = float(output.split("against brute force:")[1].split()[0])
        assert recall >= 0.93
        assert [path.name for path in user_directory.iterdir()] == ["workers.py"]
        for installed_directory in site_packages.glob("shardivf*"):
            shutil.rmtree(installed_directory)
