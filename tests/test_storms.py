"""Problem Q under every fault at once, for each kind of site."""

import random
import shutil

import numpy as np
import pytest
from flwr.app import Error, Message

from flwr_scaffold import ScaffoldError, read_site_state

from .federation import header, train
from .problems import Quadratic

OF_REPLIES = "lost", "late", "rerun late", "expired", "raised"
OF_SITES = "restart", "new node", "wipe", "corrupt", "back up", "restore", "grow", "toggle"
STORMY_ROUNDS, ROUNDS = 50, 135


class Storm:
    """Strikes at random, and keeps its own account of what each member's control must be."""

    def __init__(self, federate, weighting, folder, seed):
        self.problem, self.random = Quadratic(examples=[7, 1, 1, 1]), random.Random(seed)
        self.weighting, self.folder = weighting, folder
        self.federation = federate(self.problem, sites=3, state_dir=folder)
        self.federation.respond = self.respond
        self.faults, self.previous, self.accepted, self.online = {}, {}, {}, {0, 1, 2}
        self.struck, self.dormant = set(), set()
        # One site leaves and another stalls for long enough to go dormant. Then nobody answers.
        self.leaver, self.staller = self.random.sample([1, 2], 2)
        start = self.random.randrange(4, 10)
        self.away, self.outage = range(start, start + 30), range(start + 32, start + 36)

    def respond(self, site, message, context):
        asked = header(message)
        fault = self.faults.get(site)
        self.struck.add(fault)
        if fault == "raised":
            return Message(Error(2, "The handler raised."), reply_to=message)
        reply = self.federation.handle(message, context)
        state = read_site_state(context, self.folder)
        old_message, old_reply = self.previous.get(site, (message, None))
        self.previous[site] = message, reply
        if fault == "rerun late":  # an old instruction runs last, and its state stays
            self.federation.handle(old_message, context)
        if fault == "late":
            return old_reply and Message(old_reply.content, reply_to=message)
        if fault == "expired":
            self.federation.lose_reply(site)
        elif fault == "lost":
            return None
        elif asked["task"] == "train":
            (control,) = state.control.values()
            self.accepted[site] = control[0], self.problem.examples[site]
        elif header(reply)["init"]:
            slope = self.x - self.problem.centres[site]
            self.accepted[site] = self.problem.curvatures[site] * slope, self.problem.examples[site]
        return reply

    def after_round(self, run, number):
        self.x = run.models[number]["x"][0]
        if number:
            self.check_l5(run.strategy)
        self.faults = {}
        if number > STORMY_ROUNDS:
            self.faults = {site: "lost" for site in range(4) if self.random.random() < 0.1}
            for site in {0, 1, 2, 3} - self.online:
                self.strike(site, "toggle")
        elif number:
            self.plan(number)

    def plan(self, number):
        for _ in range(2):
            unseen = [fault for fault in OF_REPLIES if fault not in self.struck]
            self.faults[self.random.randrange(4)] = self.random.choice(
                unseen or [*OF_REPLIES, None]
            )
            self.strike(self.random.randrange(4), self.random.choice(OF_SITES))
        if number in self.away:
            self.faults[self.staller] = "lost"
            if self.leaver in self.online:
                self.strike(self.leaver, "toggle")
        if number in self.outage:
            self.faults = dict.fromkeys(range(4), "lost")
        if number % 4 == 0 and number not in self.outage:
            self.faults.pop(0, None)  # or ten empty rounds could stop the run

    def check_l5(self, strategy):
        self.dormant |= {site for site, member in strategy.members.items() if member.dormant}
        counted = [
            int(k) for k, each in strategy.members.items() if each.weight and not each.dormant
        ]
        controls, examples = np.array([self.accepted[site] for site in counted]).T
        mean = np.average(controls, weights=examples if self.weighting == "examples" else None)
        assert list(strategy.control.values()) == [pytest.approx([mean], abs=1e-12)]
        assert strategy.check_control() < 1e-12

    def strike(self, site, fault):
        self.struck.add(fault)
        if fault == "toggle" and site:
            (self.federation.disconnect if site in self.online else self.federation.connect)(site)
            self.online ^= {site}
        elif fault in ("restart", "new node") and site in self.online:
            self.federation.restart(site, same_node_id=fault == "restart")
        elif fault == "grow":
            self.problem.examples[site] += 2
        for path in sorted(self.folder.glob("*/*/state.safetensors"))[site : site + 1]:
            backup = path.with_suffix(".backup")
            if fault == "wipe":
                path.unlink()
            elif fault == "corrupt":
                path.write_bytes(path.read_bytes()[:-1] + b"!")
            elif fault == "back up":
                shutil.copy(path, backup)
            elif fault == "restore" and backup.exists():
                shutil.copy(backup, path)


@pytest.mark.parametrize(
    ("api", "kind", "weighting", "seed"),
    [
        ("message", "federation", "examples", 0),
        ("numpy-client", "in_numpy", "uniform", 1),
        ("message", "modded", "examples", 3),
    ],
)
def test_l5_and_the_optimum_survive_any_mix_of_faults(api, kind, weighting, seed, tmp_path):
    def federate(problem, **options):
        return getattr(problem, kind)(api, **options)

    storm = Storm(federate, weighting, tmp_path / "sites", seed + 10 * (api == "message"))
    options = {"weighting": weighting, "fraction": 0.75, "seed": seed}
    options |= {"state_dir": tmp_path / "server", "retire_after": 14 if seed % 2 else None}

    def kill_or_strike(run, number):
        storm.after_round(run, number)
        if number == min(run.models):  # a resume starts with a clear sky
            storm.faults = {}
        elif number >= 20 and not resumed and number % 4 == 1:
            raise ScaffoldError("The server is killed.")

    arguments, resumed = (api, storm.federation, storm.problem.initial(), ROUNDS), False
    with pytest.raises(ScaffoldError, match="killed"):
        train(*arguments, kill_or_strike, **options)
    resumed = True
    run = train(*arguments, kill_or_strike, **options)
    assert storm.struck >= {*OF_REPLIES, *OF_SITES} and storm.dormant
    assert run.final["x"] == pytest.approx(storm.problem.optimum(weighting=weighting), abs=1e-9)
