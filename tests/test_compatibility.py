"""What `_flower.wire.compatibility` takes for granted. CI runs this on each supported Flower."""

import subprocess
import sys

import numpy as np
import pytest

from flwr_scaffold._flower.wire.compatibility import cause_of

from .federation import train
from .problems import Quadratic


@pytest.mark.parametrize(
    "text",
    [
        "<class 'flwr_scaffold._core.errors.ScaffoldError'>:<'It is so. Do that.'>",
        "<class 'ray.RayTaskError'>:<'Traceback\nScaffoldError: It is so. Do that.\n\nThe above'>",
    ],
)
def test_our_error_is_found_in_either_engines_text(text):
    assert cause_of(text) == "It is so. Do that."


def test_the_mod_reads_and_writes_both_apis_records(api):
    problem = Quadratic()
    assert train(api, problem.in_numpy(api), problem.initial(), 2).total("accepted") == 8


def test_secagg_passes_whole_numbers_and_survives_an_early_drop_out():
    problem, secure = Quadratic(), {"secure_aggregation": True}
    federation = problem.in_numpy("message", **secure)

    def respond(site, message, context):
        if site == 3 and "secaggplus_configs" in message.content:
            return None
        return federation.handle(message, context)

    federation.respond = respond
    run = train("message", federation, problem.initial(), 1, **secure)
    ends = [a * (1 - (1 - 0.02 * h) ** 10) for h, a in [(1, -3), (2, 1), (4, 2)]]
    assert run.final["x"] == pytest.approx(np.mean(ends), abs=1e-10)


def test_a_handlers_own_key_error_is_not_taken_for_the_other_api():
    text = "<class 'KeyError'>:<''config''>"
    assert cause_of(text) == text and cause_of(text, message_api=False).startswith(text)


WITHOUT_PRIVATE_NAMES = """
import sys, flwr.client.mod, flwr.clientapp, flwr.server.workflow, flwr.serverapp.strategy
private = "app.message", "common.constant", "common.serde", "compat", "server.compat", "supercore"
for name in list(sys.modules):
    if name.removeprefix("flwr.").startswith(private) and name.startswith("flwr."):
        sys.modules[name] = None
import flwr_scaffold, flwr_scaffold.clientapp, flwr_scaffold.serverapp, flwr_scaffold.testing
"""


def test_importing_needs_none_of_flowers_private_names():
    done = subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_NAMES], capture_output=True)
    assert done.returncode == 0, done.stderr
