"""What release 0.3 computed and stored, in format 3, which every later one is held to.

`record` made the fixtures in `release-0.3` when run at commit a6c7ef4. Never make them again.
"""

import json
import shutil

import pytest
from numpy.testing import assert_allclose

from flwr_scaffold import read_site_state

from .federation import Federation, train
from .problems import Network, Regression, flat
from .released import FIXTURES, assert_same, summarise

RELEASE = FIXTURES / "release-0.3"
SECURE = {"secure_aggregation": True}
AUTO = {"server_momentum": "auto", "average": True}
CASES = {
    "quorum": (Regression(), {"quorum": 0.6, **AUTO}),
    "network": (Network(steps=3), {"fraction": 0.7, "bits": 8, **AUTO}),
    "secure": (Regression(sites=4), SECURE),
}


def run_case(case, folder, rounds):
    problem, options = CASES[case]
    site_options = SECURE if case == "secure" else {}
    app = problem.modded("message", state_dir=folder / "sites", **site_options).app
    federation = Federation(app, problem.sites, seconds={0: 3.5, 1: 2.25})
    options = {"seed": 3, "timeout": 100, "state_dir": folder / "server", **options}
    return train("message", federation, problem.initial(), rounds, **options)


def record(scratch):
    results = {}
    for case in CASES:
        folder = scratch / case
        first = summarise(run_case(case, folder, 6))
        # Only a secure run cannot go on as it was without its sites' folders.
        unwanted = ["lock"] if case == "secure" else ["lock", "sites"]
        shutil.copytree(folder, RELEASE / case, ignore=shutil.ignore_patterns(*unwanted))
        results[case] = first, summarise(run_case(case, folder, 10))
    (RELEASE / "results.json").write_text(json.dumps(results) + "\n")
    problem = Regression(sites=1, steps=2)
    federation = problem.modded("message", anchors="full", state_dir=scratch / "site")
    train("message", federation, problem.initial(), 1)
    shutil.copytree(next(scratch.glob("site/run-*")), RELEASE / "site")


def recorded(case):
    return json.loads((RELEASE / "results.json").read_text())[case]


@pytest.mark.parametrize("case", CASES)
def test_a_run_gives_the_released_results(case, tmp_path):
    assert_same(run_case(case, tmp_path, 6), recorded(case)[0], CASES[case][0])


@pytest.mark.parametrize("case", CASES)
def test_a_released_folder_resumes(case, tmp_path):
    folder = shutil.copytree(RELEASE / case, tmp_path / "state")
    assert_same(run_case(case, folder, 10), recorded(case)[1], CASES[case][0])


def test_a_released_sites_state_opens_whole(tmp_path):
    problem = Regression(sites=1, steps=2)
    context = problem.modded("message").context(0)
    shutil.copytree(RELEASE / "site", tmp_path / f"run-{context.run_id}")
    state, x = read_site_state(context, tmp_path), flat(problem.initial())
    y = x - problem.rate * problem.gradient(0, x)
    assert (state.round, state.steps) == (1, 2)
    assert_allclose([flat(anchor) for anchor, _ in state.anchors_and_draws()], [x, y])
    assert_allclose(flat(state.control), (problem.gradient(0, x) + problem.gradient(0, y)) / 2)
