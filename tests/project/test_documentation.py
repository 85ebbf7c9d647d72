"""The code in the README and the getting-started page runs, and prints what its comments state."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
from helpers.processes import PythonProcess, get_output

REPOSITORY_ROOT = Path(__file__).parents[2]
CODE_BLOCK_REGEX = re.compile(r"```(python|sh)\n(.*?)```", re.DOTALL)
CONSOLE_BLOCK_REGEX = re.compile(r"```console\n(.*?)```", re.DOTALL)
# In a Python block, the comment after a `print` call is its expected output.
EXPECTED_OUTPUT_REGEX = re.compile(r"print\(.*\)  # (.*)")
RELATIVE_LINK_REGEX = re.compile(r"\]\(([\w./-]+)#?([\w-]*)\)")


def run_shell_block(code, exit_stack):
    """Run each `shardivf` command. One that ends with `&` runs until `exit_stack` is closed."""
    for _, *arguments in map(shlex.split, code.splitlines()):
        if arguments[-1] == "&":
            server = exit_stack.enter_context(PythonProcess("-m", "shardivf", *arguments[:-1]))
            exit_stack.callback(server.wait)
            exit_stack.callback(server.terminate)
        else:
            assert get_output(PythonProcess("-m", "shardivf", *arguments))


@pytest.mark.parametrize("page", ["README.md", "docs/getting-started.md"])
def test_code_blocks_run_in_order_and_print_the_documented_output(
    page, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    with contextlib.ExitStack() as exit_stack:
        for language, code in CODE_BLOCK_REGEX.findall((REPOSITORY_ROOT / page).read_text()):
            if language == "python":
                exec(code, namespace)
                assert capsys.readouterr().out.splitlines() == EXPECTED_OUTPUT_REGEX.findall(code)
            else:
                run_shell_block(code, exit_stack)
    assert "shardivf" in namespace


@pytest.mark.timeout(600)
def test_first_readme_commands_run_in_a_fresh_clone(tmp_path):
    clone_directory = tmp_path / "clone"
    gitignore_lines = (REPOSITORY_ROOT / ".gitignore").read_text().split()
    ignored_patterns = [".git", *(line.strip("/") for line in gitignore_lines)]
    shutil.copytree(
        REPOSITORY_ROOT, clone_directory, ignore=shutil.ignore_patterns(*ignored_patterns)
    )
    # The environment reuses the installed dependencies, so that nothing is downloaded.
    venv.create(clone_directory / ".venv", symlinks=True, with_pip=True)
    site_packages = next(clone_directory.glob(".venv/lib/*/site-packages"))
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    offline_variables = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PYTHONPATH": ""}

    block = CONSOLE_BLOCK_REGEX.search((REPOSITORY_ROOT / "README.md").read_text())[1]
    *commands, test_command = (line.removeprefix("$ ") for line in block.splitlines())
    assert test_command.startswith("scripts/test ")  # It is skipped, because it runs this test.
    result = subprocess.run(
        ["bash", "-e", "-c", "\n".join(commands)],
        cwd=clone_directory,
        env=os.environ | offline_variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    for expected in ("recall@10", "Loaded 8 records", "trail-shoes", "espresso-machine"):
        assert expected in result.stdout


def test_every_relative_link_points_to_an_existing_file_and_heading():
    for page_path in [REPOSITORY_ROOT / "README.md", *REPOSITORY_ROOT.glob("docs/*.md")]:
        for target, anchor in RELATIVE_LINK_REGEX.findall(page_path.read_text()):
            target_path = page_path.parent / target
            assert target_path.exists(), f"{page_path.name} links to {target}"
            if anchor:
                heading = f"# {anchor.replace('-', ' ')}\n"
                assert heading in target_path.read_text().lower(), f"{page_path.name}: #{anchor}"
