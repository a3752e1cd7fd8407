"""The app of examples/hospitals, run in this process."""

import json
import tempfile
from pathlib import Path

import numpy as np

from examples.hospitals.hospitals import client_app, server_app

from .federation import Federation


def in_process(folder, rounds, secure=False, node_config=None):
    """The coefficients that the app saves after at most so many rounds."""
    with tempfile.TemporaryDirectory() as output:
        config = {"data": str(folder), "output": output, "rounds": rounds}
        config |= {"secure": secure, "authenticated": False}
        Federation(client_app.app, 4, config, node_config).serve(server_app.app)
        return np.array(list(json.loads(Path(output, "model.json").read_text()).values()))
