"""Keras on each of its back ends. A process can have only one, so each gets its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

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
    done = subprocess.run([sys.executable, *arguments], env=environment, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_the_cases_hold(backend):
    python(backend, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/keras_cases.py")


def test_a_handler_may_import_keras_and_so_torch_itself():
    python("torch", "-c", LATE_IMPORT)
