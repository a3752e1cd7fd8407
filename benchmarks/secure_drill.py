"""The hospitals under secure aggregation in a real deployment, with one SuperNode killed."""

import argparse
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from flwr.app import Context, Message

from examples.deployment import Deployment
from examples.hospitals import demo
from examples.hospitals.hospitals import client_app, records, server_app
from flwr_scaffold.testing import InProcessGrid

from .drill import history, until
from .sites import quiet

VICTIM = len(records.HOSPITALS) - 1


class WithoutVictim(InProcessGrid):
    """The victim does not answer in round 2."""

    def deliver(self, site: int | str, message: Message, context: Context) -> Message | None:
        if site == VICTIM and len(history(Path(str(context.run_config["output"])) / "state")) == 1:
            self.lose_reply(site)
        return super().deliver(site, message, context)


def model_in(folder: Path) -> np.ndarray:
    return np.array(list(json.loads((folder / "model.json").read_text()).values()))


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("hospitals", type=Path, help="the folder of their four files")
    data, victim = arguments.parse_args().hospitals.resolve(), records.HOSPITALS[VICTIM]
    quiet()
    with ThreadPoolExecutor() as pool, Deployment() as deployment:
        deployed, here = deployment.home / "deployed", deployment.home / "here"
        config = {"rounds": 3, "secure": True, "data": str(data), "authenticated": False}
        run_config = demo.start(deployment, {**config, "output": str(deployed)})
        running = pool.submit(deployment.run, demo.APP, run_config)
        until(lambda: len(history(deployed / "state")) == 1, running)
        time.sleep(6)  # into round 2's exchange of keys
        deployment.kill_supernode(victim)
        until(lambda: len(history(deployed / "state")) == 2, running)
        deployment.start_supernode(victim, demo.node_config(victim, deployment, config))
        running.result()

        WithoutVictim(client_app.app, 4, {**config, "output": str(here)}).serve(server_app.app)
        missed = [line["missed"] for line in history(deployed / "state")]
        difference = np.abs(model_in(deployed) - model_in(here)).max()
    print(f"Missed, by round: {missed}. Largest difference from one process: {difference}")
    sys.exit(missed != [[], [victim], []] or bool(difference))


if __name__ == "__main__":
    main()
