"""Kill a SuperNode, then the ServerApp, in a real deployment. Then carry a 250 MB control."""

import json
import logging
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from safetensors.numpy import load_file

from examples.deployment import Deployment
from examples.launch import RunFailedError
from tests.federation import APIS, Federation, after, train

from .app.bowl import client_app

APP = Path(__file__).parent / "app"
DEFAULTS = tomllib.loads((APP / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
SITES = ["north", "south"]


def saved(folder):
    """The model and the history's lines."""
    lines = (folder / "history.jsonl").read_text().splitlines()
    return load_file(folder / "checkpoint.safetensors")["model/x"], list(map(json.loads, lines))


def undisturbed(config, sits_out=None):
    """The same app in this process, where "south" may simply not be selected in one round."""
    with tempfile.TemporaryDirectory() as folder:
        config = {**DEFAULTS, **config, "stall": "", "site-dir": folder}
        federation = Federation(client_app.app, SITES, config)
        south, events = federation.context("south"), {}
        if sits_out:
            events[sits_out - 1] = lambda _: federation.disconnect("south")
            events[sits_out] = lambda _: federation.contexts.update({south.node_id: south})
        initial = {"x": np.zeros(config["size"], np.float32)}
        return train(config["api"], federation, initial, config["rounds"], after(events)).final["x"]


def until(condition, running):
    deadline = time.monotonic() + 600
    while not condition():
        if running.done() or time.monotonic() > deadline:
            raise RunFailedError(f"The run did not get to the planned kill: {running.result(0)}")
        time.sleep(0.2)


def kills(deployment, api, pool):
    folder, stall = deployment.home / f"state-{api}", deployment.home / "stall"
    config = {"api": api, "rounds": 5, "state-dir": str(folder), "stall": str(stall)}
    config["site-dir"] = str(deployment.home / "sites")
    stall.mkdir(exist_ok=True)
    (stall / "south-2").touch(), (stall / "north-4").touch()

    running = pool.submit(deployment.run, APP, config)
    until(lambda: not (stall / "south-2").exists(), running)
    deployment.kill_supernode("south")
    until(lambda: len(saved(folder)[1]) == 2, running)  # Flower takes a minute to miss the node
    deployment.start_supernode("south", {"site-id": "south"})
    until(lambda: not (stall / "north-4").exists(), running)
    for process in deployment.processes():
        with suppress(psutil.Error):
            if "flwr-serverapp" in " ".join(process.cmdline()):
                process.kill()
    assert isinstance(running.exception(600), RunFailedError), "the ServerApp was not killed"
    assert "Resuming after round 3" in deployment.run(APP, config)

    model, lines = saved(folder)
    for outcome in "missed", "repaired":
        by_round = {line["round"]: line[outcome] for line in lines if line[outcome]}
        print(f"{api}, {outcome} by round: {by_round}")
    return report(api, model, undisturbed(config, sits_out=2))


def large(deployment, api):
    folder = deployment.home / f"large-{api}"
    config = {"api": api, "rounds": 3, "size": 62_500_000, "state-dir": str(folder)}
    config["site-dir"] = str(deployment.home / "sites")
    deployment.run(APP, config)
    model, lines = saved(folder)
    whole = all(line["accepted"] == SITES and not line["repaired"] for line in lines)
    print(f"{api}, 250 MB: every reply accepted and no control lost: {whole}")
    # Coordinates do not interact, so a short model is the reference for the first of a long one.
    return report(f"{api}, 250 MB", model[:1024], undisturbed({**config, "size": 1024})) and whole


def report(name, model, expected):
    difference = np.abs(model - expected).max()
    print(f"{name}: largest difference from the undisturbed run: {difference}", flush=True)
    return difference == 0


def main():
    logging.disable(logging.WARNING)
    with ThreadPoolExecutor() as pool, Deployment() as deployment:
        deployment.start_superlink()
        for site in SITES:
            deployment.start_supernode(site, {"site-id": site})
        passed = [kills(deployment, api, pool) for api in APIS]
        passed += [large(deployment, api) for api in APIS]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
