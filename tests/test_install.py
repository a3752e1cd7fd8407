"""`.ci/install`, with stand-ins for Pythons that this machine need not have."""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def install(folder, python):
    shutil.copytree(ROOT / ".ci", folder / ".ci")
    for name in "pyproject.toml", "constraints.txt":
        shutil.copy(ROOT / name, folder)
    script(folder / ".venv/bin/pip", "true")
    script(folder / ".venv/bin/python", "false")  # it fails the test of its version
    script(folder / "python", python)
    environment = {**os.environ, "PYTHON": str(folder / "python")}
    return subprocess.run(
        [folder / ".ci/install", "dev"], env=environment, capture_output=True, text=True
    )


def test_an_environment_from_too_old_a_python_is_replaced(tmp_path):
    done = install(tmp_path, 'echo "$@"')
    assert done.returncode == 0 and "-m venv --clear .venv" in done.stdout


def test_too_old_a_python_is_named(tmp_path):
    done = install(tmp_path, "false")
    assert done.returncode == 1 and "older than 3.11" in done.stderr
