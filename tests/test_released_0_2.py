"""What release 0.2 computed and stored, in format 2, which every later one is held to.

`record` made the fixtures in `release-0.2` when run at commit aeffa36. Never make them again.
"""

import json
import shutil

import pytest
from numpy.testing import assert_allclose

from flwr_scaffold import read_site_state

from .federation import train
from .problems import Network, Regression, flat
from .released import FIXTURES, assert_same, summarise

RELEASE = FIXTURES / "release-0.2"
SECURE = {"secure_aggregation": True}
COUNTER = 32  # its place in the flat model
CASES = {
    "recipe": (Network(steps=3), {"server_momentum": 0.7, "average": True, "fraction": 0.7}),
    "adam": (Regression(), {"server_optimizer": "adam", "fraction": 0.5}),
    "bits": (Regression(), {"bits": 8, "fraction": 0.5}),
    "secure": (Regression(sites=4), SECURE),
}


def run_case(case, folder, rounds):
    problem, options = CASES[case]
    site_options = SECURE if case == "secure" else {}
    federation = problem.modded("message", state_dir=folder / "sites", **site_options)
    federation.lose(lambda site, number: (site + number) % 5 == 2)
    options = {"seed": 3, "state_dir": folder / "server", **options}
    return train("message", federation, problem.initial(), rounds, **options)


def record(scratch):
    results = {}
    for case in CASES:
        folder = scratch / case
        first = summarise(run_case(case, folder, 3))
        # Only a secure run cannot go on as it was without its sites' folders.
        unwanted = ["lock"] if case == "secure" else ["lock", "sites"]
        shutil.copytree(folder, RELEASE / case, ignore=shutil.ignore_patterns(*unwanted))
        results[case] = first, summarise(run_case(case, folder, 5))
    (RELEASE / "results.json").write_text(json.dumps(results) + "\n")
    problem = Regression(sites=1, steps=2)
    federation = problem.modded("message", anchors="full", state_dir=scratch / "site")
    train("message", federation, problem.initial(), 1)
    shutil.copytree(next(scratch.glob("site/run-*")), RELEASE / "site")


def recorded(case):
    results = json.loads((RELEASE / "results.json").read_text())[case]
    for result in results if case == "recipe" else []:
        # 0.2 averaged BatchNorm's counter over the rounds, which froze it. A round adds 3.
        result["model"][COUNTER] = 3 * max(map(int, result["metrics"]))
    return results


@pytest.mark.parametrize("case", CASES)
def test_a_run_gives_the_released_results(case, tmp_path):
    assert_same(run_case(case, tmp_path, 3), recorded(case)[0], CASES[case][0])


@pytest.mark.parametrize("case", CASES)
def test_a_released_folder_resumes(case, tmp_path):
    folder = shutil.copytree(RELEASE / case, tmp_path / "state")
    assert_same(run_case(case, folder, 5), recorded(case)[1], CASES[case][0])


def test_a_released_sites_state_opens_whole(tmp_path):
    problem = Regression(sites=1, steps=2)
    context = problem.modded("message").context(0)
    shutil.copytree(RELEASE / "site", tmp_path / f"run-{context.run_id}")
    state, x = read_site_state(context, tmp_path), flat(problem.initial())
    y = x - problem.rate * problem.gradient(0, x)
    assert (state.round, state.steps) == (1, 2)
    assert_allclose([flat(anchor) for anchor, _ in state.anchors_and_draws()], [x, y])
    assert_allclose(flat(state.mean_anchor), (x + y) / 2)
    assert_allclose(flat(state.control), (problem.gradient(0, x) + problem.gradient(0, y)) / 2)
