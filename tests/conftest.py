import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from .federation import APIS

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "HF_HUB_OFFLINE": "1"}
os.environ.setdefault("KERAS_BACKEND", "torch")
torch.set_num_threads(1)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all of torch, JAX and transformers


@pytest.fixture(params=APIS)
def api(request):
    return request.param
