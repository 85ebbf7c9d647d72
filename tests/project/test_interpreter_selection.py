"""`scripts/environment` finds a supported Python interpreter, also behind a version manager."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
RUN_PYTHON = f'exec "{sys.executable}" "$@"'


@pytest.mark.parametrize(
    ("shims", "is_found"),
    [
        ({"python3": RUN_PYTHON}, True),
        ({"python3": "exit 1", "python3.15": RUN_PYTHON}, True),
        ({"python3": f"[ ! -e .python-version ] && {RUN_PYTHON}"}, True),
        ({"python3": f'[ "$PYENV_VERSION" = 3.15 ] && {RUN_PYTHON}'}, True),
        ({"python3": "exit 1"}, False),
    ],
    ids=[
        "default",
        "old default",
        "pinned version is absent",
        "installed but not selected",
        "none",
    ],
)
def test_supported_interpreter_is_found(tmp_path, shims, is_found):
    for name, body in shims.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    for tool in ("dirname", "env"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    result = subprocess.run(
        [shutil.which("bash"), "-euc", "source scripts/environment; find_python"],
        cwd=REPOSITORY_ROOT,
        env=os.environ | {"PATH": str(tmp_path), "PYTHON": "", "PYENV_VERSION": ""},
        capture_output=True,
        text=True,
    )
    assert (result.returncode == 0) == is_found
    assert result.stdout.strip() == (sys._base_executable if is_found else "")
