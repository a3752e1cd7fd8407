"""Keras on each of its back ends. A process can have only one, so each gets its own.

Every case of `keras_cases.py` is a test here: `tests/run -k "jax and saved_model"` runs one.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

CASES_FILE = Path(__file__).with_name("keras_cases.py")
CASES = re.findall(r"^def test_(\w+)", CASES_FILE.read_text(), re.MULTILINE)
BACKENDS = [
    pytest.param(name, marks=pytest.mark.xdist_group(f"keras-{name}"))
    for name in ("tensorflow", "jax", "torch")
]

pytestmark = pytest.mark.engine

LATE_IMPORT = """
import sys
import numpy as np
from flwr_scaffold.clientapp import ScaffoldMod
from tests.fedavg import fedavg_app
from tests.federation import Federation, train

def fit(site, number, arrays):
    import keras
    from flwr_scaffold.keras import corrected
    x = keras.Variable(arrays[0])
    corrected("sgd").apply([keras.ops.full((1,), site + 1.0)], [x])
    return {"x": x.numpy()}, 1

assert "keras" not in sys.modules and "torch" not in sys.modules
federation = Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 2)
assert train("message", federation, {"x": np.ones(1, "float32")}, 1).strategy.control["x"] == 1.5
"""


def python(backend, *arguments):
    environment = {**os.environ, "KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"}
    options = {"cwd": Path(__file__).parents[1], "capture_output": True, "text": True}
    return subprocess.run([sys.executable, *arguments], env=environment, **options)


@pytest.fixture(scope="module", params=BACKENDS)
def outcomes(request, tmp_path_factory):
    """Runs the cases that were selected for one back end, all in one process."""
    backend, report = request.param, tmp_path_factory.mktemp("keras") / "report.xml"
    selected = [
        f"{CASES_FILE}::test_{item.callspec.params['case']}"
        for item in request.session.items
        if "outcomes" in item.fixturenames and item.callspec.params["outcomes"] == backend
    ]
    done = python(
        backend, "-m", "pytest", "-p", "no:cacheprovider", "--junitxml", report, *selected
    )
    assert done.returncode in (0, 1), done.stdout + done.stderr  # 1 is for a case that failed
    return ElementTree.parse(report).findall(".//testcase")


@pytest.mark.parametrize("case", CASES)
def test_keras(outcomes, case):
    runs = [run for run in outcomes if run.get("name").partition("[")[0] == f"test_{case}"]
    failures = [
        f"{run.get('name')}\n{problem.text}"
        for run in runs
        for problem in (*run.iter("failure"), *run.iter("error"))
    ]
    assert runs and not failures, "\n".join(failures)
    if (skipped := runs[0].find("skipped")) is not None:
        pytest.skip(skipped.get("message"))


def test_a_handler_may_import_keras_and_so_torch_itself():
    done = python("torch", "-c", LATE_IMPORT)
    assert done.returncode == 0, done.stdout + done.stderr
