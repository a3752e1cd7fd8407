"""What releases 0.2 to 0.4 computed and stored, which every later one is held to.

`Release.record` made each release's fixtures when run at its commit. Never make them again.
"""

import json
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
from flwr.app import ConfigRecord
from numpy.testing import assert_allclose

from flwr_scaffold import read_site_state
from flwr_scaffold.clientapp import ScaffoldMod

from .fedavg import fedavg_app
from .federation import Federation, train
from .problems import Network, Quadratic, Regression, flat
from .released import FIXTURES, assert_same, summarise

SECURE = {"secure_aggregation": True}
AUTO = {"server_momentum": "auto", "average": True}
COUNTER = 32  # the place of BatchNorm's counter in the flat model


def counting(message, context, call_next):
    """A mod that keeps a count of its site's rounds in Context.state, and reports it."""
    rounds = context.state.get("own", {"rounds": 0})["rounds"] + 1
    context.state["own"] = ConfigRecord({"rounds": rounds})
    reply = call_next(message, context)
    reply.content["metrics"]["rounds"] = rounds
    return reply


@dataclass(frozen=True)
class Release:
    version: str
    commit: str
    rounds: tuple  # of the stored run, and of its resume
    cases: dict
    seconds: dict | None = None
    loses_replies: bool = False

    @property
    def fixtures(self):
        return FIXTURES / f"release-{self.version}"

    def run(self, case, folder, rounds, **extra):
        problem, options = self.cases[case]
        mods = [ScaffoldMod(state_dir=folder / "sites", secure_aggregation=case == "secure")]
        app = fedavg_app(problem.fit, mods=mods + [counting] * (case == "own"))
        federation = Federation(app, problem.sites, seconds=self.seconds)
        if self.loses_replies:
            federation.lose(lambda site, number: (site + number) % 5 == 2)
        timeout = 100 if self.seconds else 0
        options = {"seed": 3, "timeout": timeout, "state_dir": folder / "server"} | extra | options
        return train("message", federation, problem.initial(), rounds, **options)

    def record(self, scratch):
        results = {}
        for case in self.cases:
            folder = scratch / case
            first = summarise(self.run(case, folder, self.rounds[0]))
            # The other runs go on as they were without their sites' folders.
            unwanted = ["lock"] if case in ("secure", "own") else ["lock", "sites"]
            shutil.copytree(folder, self.fixtures / case, ignore=shutil.ignore_patterns(*unwanted))
            results[case] = first, summarise(self.run(case, folder, self.rounds[1]))
        (self.fixtures / "results.json").write_text(json.dumps(results) + "\n")
        problem = Regression(sites=1, steps=2)
        federation = problem.modded("message", anchors="full", state_dir=scratch / "site")
        train("message", federation, problem.initial(), 1)
        shutil.copytree(next(scratch.glob("site/run-*")), self.fixtures / "site")

    def recorded(self, case):
        results = json.loads((self.fixtures / "results.json").read_text())[case]
        for result in results:
            if case == "recipe":
                # 0.2 averaged BatchNorm's counter over the rounds, which froze it. A round adds 3.
                result["model"][COUNTER] = 3 * max(map(int, result["metrics"]))
            if not self.seconds:  # the clock was the real one
                for metrics in result["metrics"].values():
                    metrics.pop("scaffold/seconds", None)
        return results


RELEASES = [
    Release(
        "0.2",
        "aeffa36",
        (3, 5),
        {
            "recipe": (
                Network(steps=3),
                {"server_momentum": 0.7, "average": True, "fraction": 0.7},
            ),
            "adam": (Regression(), {"server_optimizer": "adam", "fraction": 0.5}),
            "bits": (Regression(), {"bits": 8, "fraction": 0.5}),
            "secure": (Regression(sites=4), SECURE),
        },
        loses_replies=True,
    ),
    Release(
        "0.3",
        "a6c7ef4",
        (6, 10),
        {
            "quorum": (Regression(), {"quorum": 0.6, **AUTO}),
            "network": (Network(steps=3), {"fraction": 0.7, "bits": 8, **AUTO}),
            "secure": (Regression(sites=4), SECURE),
        },
        seconds={0: 3.5, 1: 2.25},
    ),
    Release(
        "0.4",
        "e365b84",
        (4, 7),
        {
            "network": (Network(steps=3), {}),
            "limit": (Quadratic(centres=(-3000, 1, 2, 5)), {"outlier_limit": 5}),
            "momentum": (Regression(), {"server_momentum": "auto"}),
            "own": (Quadratic(), {}),
        },
    ),
]


def cases(*but):
    return pytest.mark.parametrize(
        ("release", "case"),
        [
            pytest.param(release, case, id=f"{release.version}-{case}")
            for release in RELEASES
            for case in release.cases
            if case not in but
        ],
    )


# A new run has today's momentum for linear models, and gives a site that is left out no vote.
@cases("momentum", "limit")
def test_a_run_gives_the_released_results(release, case, tmp_path):
    run = release.run(case, tmp_path, release.rounds[0], server_optimizer="sgd")
    assert_same(run, release.recorded(case)[0], release.cases[case][0])


@cases()
def test_a_released_folder_resumes(release, case, tmp_path):
    folder = shutil.copytree(release.fixtures / case, tmp_path / "state")
    run = release.run(case, folder, release.rounds[1])
    assert_same(run, release.recorded(case)[1], release.cases[case][0])


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.version)
def test_a_released_sites_state_opens_whole(release, tmp_path):
    problem = Regression(sites=1, steps=2)
    context = problem.modded("message").context(0)
    shutil.copytree(release.fixtures / "site", tmp_path / f"run-{context.run_id}")
    state, x = read_site_state(context, tmp_path), flat(problem.initial())
    y = x - problem.rate * problem.gradient(0, x)
    assert (state.round, state.steps) == (1, 2)
    assert_allclose([flat(anchor) for anchor, _ in state.anchors_and_draws()], [x, y])
    assert_allclose(flat(state.mean_anchor), (x + y) / 2)
    assert_allclose(flat(state.control), (problem.gradient(0, x) + problem.gradient(0, y)) / 2)


def observing(folder, rounds):
    """Sites with a least value that starts at infinity. 0.4 stored one round as `infinite`."""

    def fit(site, number, arrays):
        model, examples = Quadratic().fit_by_hand(site, number, arrays[:1])
        return model | {"least": np.asarray(np.minimum(arrays[1], site))}, examples

    federation = Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 4)
    start = {"x": np.zeros(1), "least": np.full((), np.inf)}
    return train("message", federation, start, rounds, state_dir=folder)


def test_a_folder_with_an_infinite_size_resumes(tmp_path):
    folder = shutil.copytree(FIXTURES / "release-0.4" / "infinite", tmp_path / "state")
    resumed, unbroken = observing(folder, 3).final, observing(None, 3).final
    assert resumed["x"] == pytest.approx(unbroken["x"]) and resumed["least"] == unbroken["least"]
