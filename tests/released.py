"""How a run is recorded in the fixtures of a release, and compared with them."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from .problems import Network

FIXTURES = Path(__file__).parent / "fixtures"


def summarise(run):
    model = np.concatenate([array.ravel() for array in run.final.values()]).tolist()
    return {"model": model, "metrics": {str(key): dict(each) for key, each in run.metrics.items()}}


def assert_same(run, expected, problem):
    rounding = 1e-4 if isinstance(problem, Network) else 1e-11
    found = summarise(run)
    assert_allclose(found["model"], expected["model"], rtol=rounding, atol=rounding)
    assert found["metrics"].keys() == expected["metrics"].keys()
    for number, metrics in expected["metrics"].items():
        # A header's length is part of the traffic, and no result.
        metrics = {name: each for name, each in metrics.items() if "/bytes-" not in name}
        shared = {name: found["metrics"][number][name] for name in metrics}
        silence = "scaffold/rounds-since-heard"
        assert shared.pop(silence) == metrics.pop(silence)
        assert shared == pytest.approx(metrics, rel=rounding)
