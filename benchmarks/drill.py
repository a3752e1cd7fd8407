"""In a real deployment: kills, a site that shuts down, slow ones, and a 250 MB control."""

import argparse
import json
import logging
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from pathlib import Path

import numpy as np
import psutil
from flwr.app import Context, Message
from opacus.accountants import RDPAccountant
from safetensors.numpy import load_file

from examples.deployment import Deployment
from examples.launch import RunFailedError
from flwr_scaffold.testing import InProcessGrid

from .app.bowl import client_app, server_app
from .proxy import Proxy

APP = Path(__file__).parent / "app"
DEFAULTS = tomllib.loads((APP / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
SITES, APIS = ["north", "south"], ["numpy-client", "message"]


def history(folder: Path) -> list[dict]:
    path = folder / "history.jsonl"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def model_in(folder: Path) -> np.ndarray:
    return load_file(folder / "checkpoint.safetensors")["model/x"]


def undisturbed(
    config: dict, sits_out: int | None = None, seconds: dict | None = None
) -> np.ndarray:
    """The same app in this process, where one reply of "south" may simply not count."""

    class Grid(InProcessGrid):
        def deliver(self, site: str, message: Message, context: Context) -> Message | None:
            if (site, message.metadata.group_id) == ("south", str(sits_out)):
                self.lose_reply(site)
            return super().deliver(site, message, context)

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        config = {
            **DEFAULTS,
            **config,
            "stall": "",
            "site-dir": folder,
            "state-dir": f"{folder}/run",
        }
        Grid(client_app.app, SITES, config, seconds=seconds).serve(server_app.app)
        return model_in(Path(config["state-dir"]))


def until(condition: Callable[[], bool], running: Future[str]) -> None:
    deadline = time.monotonic() + 600
    while not condition():
        if running.done() or time.monotonic() > deadline:
            raise RunFailedError(f"The run did not get to the planned kill: {running.result(0)}")
        time.sleep(0.2)


def kills(deployment: Deployment, api: str, pool: ThreadPoolExecutor) -> bool:
    folder, stall = deployment.home / f"state-{api}", deployment.home / "stall"
    config = {"api": api, "rounds": 5, "state-dir": str(folder), "stall": str(stall)}
    config["site-dir"] = str(deployment.home / "sites")
    stall.mkdir(exist_ok=True)
    (stall / "south-2").write_text("20"), (stall / "north-4").write_text("20")

    running = pool.submit(deployment.run, APP, config)
    until(lambda: not (stall / "south-2").exists(), running)
    deployment.kill_supernode("south")
    until(lambda: len(history(folder)) == 2, running)  # Flower takes a minute to miss the node
    deployment.start_supernode("south", {"site-id": "south"})
    until(lambda: not (stall / "north-4").exists(), running)
    for process in deployment.processes():
        with suppress(psutil.Error):
            if "flwr-serverapp" in " ".join(process.cmdline()):
                process.kill()
    assert isinstance(running.exception(600), RunFailedError), "the ServerApp was not killed"
    assert "Resuming after round 3" in deployment.run(APP, config)

    model, lines = model_in(folder), history(folder)
    for outcome in "missed", "repaired":
        by_round = {line["round"]: line[outcome] for line in lines if line[outcome]}
        print(f"{api}, {outcome} by round: {by_round}")
    return report(api, model, undisturbed(config, sits_out=2))


def accountant(deployment: Deployment, api: str, pool: ThreadPoolExecutor) -> bool:
    """A SuperNode is killed after its second round's training. The run is resumed after round 3."""
    folder, stall = deployment.home / "accountant", deployment.home / "stall"
    config = {"api": "accountant", "rounds": 3, "state-dir": str(folder), "stall": str(stall)}
    config["site-dir"] = str(deployment.home / "sites")
    stall.mkdir(exist_ok=True)
    (stall / "south-2").write_text("20")
    running = pool.submit(deployment.run, APP, config)
    until(lambda: not (stall / "south-2").exists(), running)
    deployment.kill_supernode("south")
    until(lambda: len(history(folder)) == 2, running)
    deployment.start_supernode("south", {"site-id": "south"})
    running.result()
    deployment.run(APP, config | {"rounds": 4})

    reference = RDPAccountant()
    for _ in range(4 * client_app.STEPS):  # the round whose reply was lost counts too
        reference.step(noise_multiplier=client_app.NOISE, sample_rate=client_app.SAMPLE_RATE)
    spent, lines = reference.get_epsilon(client_app.DELTA), history(folder)
    reported = lines[-1]["sites"]["south"]["epsilon"]
    print(
        f"Round 2 missed {lines[1]['missed']}, which spent ε = {spent:.4f} and says {reported:.4f}"
    )
    return bool(np.isclose(reported, spent))


def newcomer(deployment: Deployment, api: str, pool: ThreadPoolExecutor) -> bool:
    """Without `bind_nodes`, nodes claim a site in turn. The last lacks the site's folder."""
    config = {"api": api, "bind-nodes": False, "state-dir": str(deployment.home / "newcomer")}
    deployment.stop_supernode("south")
    was_sent = {}
    nodes = {"first": "own", "moved": "own", "stranger": "other"}  # each with its state-dir
    for rounds, (name, folder) in enumerate(nodes.items(), 2):
        note = deployment.home / f"{name}.txt"
        node_config = {"state-dir": str(deployment.home / folder), "note": str(note)}
        deployment.start_supernode(name, {"site-id": "south", **node_config})
        log = deployment.run(APP, config | {"rounds": rounds})
        deployment.stop_supernode(name)
        was_sent[name] = "True" in note.read_text()
        print(f"{name}: sent the control: {was_sent[name]}; warned of: {'A new node' in log}")
    deployment.start_supernode("south", {"site-id": "south"})
    return was_sent["moved"] and not was_sent["stranger"]


def departure(deployment: Deployment, api: str, pool: ThreadPoolExecutor) -> bool:
    """The first site in the order of the sum is slow. The second answers and shuts down."""
    folder, stall = deployment.home / f"departure-{api}", deployment.home / "stall"
    config = {"api": api, "rounds": 2, "state-dir": str(folder), "stall": str(stall)}
    stall.mkdir(exist_ok=True)
    (stall / "north-2").write_text("50")
    running = pool.submit(deployment.run, APP, config)
    until(lambda: not (stall / "north-2").exists(), running)
    time.sleep(25)
    deployment.stop_supernode("south")
    running.result()
    deployment.start_supernode("south", {"site-id": "south"})
    print(f"{api}, departure: round 2 accepted {history(folder)[-1]['accepted']}")
    return report(f"{api}, departure", model_in(folder), undisturbed(config))


def quorum(deployment: Deployment, api: str, pool: ThreadPoolExecutor) -> bool:
    """One SuperNode takes a minute more, and the rounds go on without it as far as they may."""
    folder, stall = deployment.home / "quorum", deployment.home / "stall"
    config = {"api": api, "rounds": 4, "quorum": 0.5, "state-dir": str(folder), "stall": str(stall)}
    stall.mkdir(exist_ok=True)
    (stall / "south-1").write_text("0")  # its enrolment takes this one
    running = pool.submit(deployment.run, APP, config)
    until(lambda: not (stall / "south-1").exists(), running)
    (stall / "south-1").write_text("60")
    running.result()
    for line in history(folder):
        seconds = line["metrics"]["scaffold/seconds"]
        print(f"round {line['round']}: {seconds:.0f} s, {line['accepted']}, late {line['late']}")
    return report("quorum", model_in(folder), undisturbed(config, seconds={"south": 10}))


def uploads(deployment: Deployment, api: str, pool: ThreadPoolExecutor) -> bool:
    """A small third site uploads through a slow proxy. Then it dies in the middle of an upload."""
    config = {"api": api, "quorum": 0.6, "size": 250_000}
    deployment.run(APP, config | {"rounds": 7, "state-dir": str(deployment.home / "two")})
    usual = np.mean(
        [line["metrics"]["scaffold/seconds"] for line in history(deployment.home / "two")[1:]]
    )

    proxy, folder = Proxy(deployment.port), deployment.home / "uploads"
    deployment.start_supernode("east", {"site-id": "east", "examples": 0.02}, proxy.port)
    config |= {"rounds": 99, "state-dir": str(folder)}
    config |= {"stop": str(stop := deployment.home / "stop")}
    running = pool.submit(deployment.run, APP, config)

    def heard() -> list[int]:
        return [line["round"] for line in history(folder) if "east" in line["accepted"]]

    until(lambda: bool(heard()), running)
    proxy.rate, first = 25_000, len(history(folder))
    until(lambda: len(heard()) > 1 and heard()[-1] > first + 2, running)
    second, before = len(history(folder)), proxy.uploaded
    until(lambda: proxy.uploaded > before + 300_000, running)
    deployment.kill_supernode("east")
    third = len(history(folder))
    until(lambda: len(history(folder)) > third + 3, running)
    stop.touch(), running.result()

    seconds = [line["metrics"]["scaffold/seconds"] for line in history(folder)]
    print(f"Without the third site, a round takes {usual:.1f} s. It was heard in rounds {heard()}.")
    spans = {"uploads slowly": seconds[first:second], "has died uploading": seconds[third:]}
    for what, span in spans.items():
        print(f"While it {what}: {np.mean(span) / usual:.2f} times that, {np.round(span, 1)}")
    return all(np.mean(span) <= 1.5 * usual for span in spans.values())


def expiry(deployment: Deployment, api: str, pool: ThreadPoolExecutor) -> bool:
    """One SuperNode stalls past its message's TTL, and must then take part again."""
    folder, stall = deployment.home / "expiry", deployment.home / "stall"
    config = {"api": api, "rounds": 5, "timeout": 40, "state-dir": str(folder), "stall": str(stall)}
    stall.mkdir(exist_ok=True)
    (stall / "south-2").write_text("55")
    deployment.run(APP, config)
    print("expiry, missed by round:", [line["missed"] for line in history(folder)])
    return history(folder)[1]["missed"] == ["south"] and history(folder)[-1]["accepted"] == SITES


def large(deployment: Deployment, api: str, pool: ThreadPoolExecutor) -> bool:
    folder = deployment.home / f"large-{api}"
    config = {"api": api, "rounds": 3, "size": 62_500_000, "state-dir": str(folder)}
    config["site-dir"] = str(deployment.home / "sites")
    deployment.run(APP, config)
    model, lines = model_in(folder), history(folder)
    whole = all(line["accepted"] == SITES and not line["repaired"] for line in lines)
    print(f"{api}, 250 MB: every reply accepted and no control lost: {whole}")
    # Coordinates do not interact, so a short model is the reference for the first of a long one.
    return report(f"{api}, 250 MB", model[:1024], undisturbed({**config, "size": 1024})) and whole


def report(name: str, model: np.ndarray, expected: np.ndarray) -> bool:
    difference = np.abs(model - expected).max()
    print(f"{name}: largest difference from the undisturbed run: {difference}", flush=True)
    return difference == 0


def main() -> None:
    parts = {
        part.__name__: part
        for part in (kills, newcomer, accountant, departure, quorum, uploads, expiry, large)
    }
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments.add_argument("--apis", nargs="+", choices=APIS, default=APIS)
    given = arguments.parse_args()
    logging.disable(logging.WARNING)
    with ThreadPoolExecutor() as pool, Deployment() as deployment:
        deployment.start_superlink()
        for site in SITES:
            deployment.start_supernode(site, {"site-id": site})
        passed = [
            parts[name](deployment, api, pool)
            for name in given.parts
            for api in given.apis
            if api == "message" or name in ("kills", "departure", "large")
        ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
