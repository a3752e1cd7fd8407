"""What the first release computed and stored, which every later one is held to.

`record` made the fixtures in `release-0.1` when run at commit 606c16a. Never make them again.
"""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

from flwr_scaffold import read_site_state

from . import reference
from .federation import APIS, train
from .problems import Network, Regression, flat
from .released import FIXTURES, assert_same, summarise

RELEASE = FIXTURES / "release-0.1"
CASES = {
    "warm start": (Regression(shuffle=True), {"fraction": 0.5}),
    "zeros": (Regression(), {"init": "zeros", "weighting": "uniform", "server_learning_rate": 1.5}),
    "batch norm": (Network(steps=3), {"fraction": 0.7}),
    "guard": (Network(steps=3, sgd={"momentum": 0.5}), {"fraction": 0.5, "guard": True}),
}


def run_case(api, case, folder, rounds):
    problem, options = CASES[case]
    federation = problem.federation(api)
    federation.lose(lambda site, number: (site + number) % 5 == 2)
    options = {"seed": 3, "guard": False, "state_dir": folder, **options}
    return train(api, federation, problem.initial(), rounds, **options)


def record(scratch):
    results = {}
    for api in APIS:
        for case in CASES:
            folder = scratch / api / case
            first = summarise(run_case(api, case, folder, 4))
            if case == "guard":
                shutil.copytree(folder, RELEASE / api, ignore=shutil.ignore_patterns("lock"))
            results[f"{api}, {case}"] = first, summarise(run_case(api, case, folder, 7))
    (RELEASE / "results.json").write_text(json.dumps(results) + "\n")
    problem = Regression(sites=1, steps=2)
    federation = problem.federation("message", anchors="full", state_dir=scratch / "site")
    train("message", federation, problem.initial(), 1)
    shutil.copytree(next(scratch.glob("site/run-*")), RELEASE / "site")


def recorded(api, case):
    return json.loads((RELEASE / "results.json").read_text())[f"{api}, {case}"]


@pytest.mark.parametrize("case", CASES)
def test_a_run_and_its_resume_give_the_released_results(api, case, tmp_path):
    for rounds, expected in zip((4, 7), recorded(api, case), strict=True):
        assert_same(run_case(api, case, tmp_path, rounds), expected, CASES[case][0])


def test_a_released_folder_resumes(api, tmp_path):
    folder = shutil.copytree(RELEASE / api, tmp_path / "state")
    assert_same(run_case(api, "guard", folder, 7), recorded(api, "guard")[1], CASES["guard"][0])


def test_a_released_sites_state_opens_whole(tmp_path):
    problem = Regression(sites=1, steps=2)
    context = problem.federation("message").context(0)
    shutil.copytree(RELEASE / "site", tmp_path / f"run-{context.run_id}")
    state, x = read_site_state(context, tmp_path), flat(problem.initial())
    anchors = [x, x - problem.rate * problem.gradient(0, x)]
    assert (state.round, state.steps) == (1, 2)
    assert_allclose([flat(anchor) for anchor, _ in state.anchors_and_draws()], anchors)
    assert_allclose(flat(state.mean_anchor), np.mean(anchors, 0))
    assert_allclose(flat(state.control), np.mean([problem.gradient(0, y) for y in anchors], 0))


def test_a_checkpoint_of_format_1_opens_whole(api, tmp_path):
    """Three rounds of Regression(sites=3). Every later release must carry on from it."""
    problem = Regression(sites=3)
    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "state")
    run = train(api, problem.federation(api), problem.initial(), 5, state_dir=folder, seed=0)
    rounds = reference.scaffold(
        flat(problem.initial()), problem.gradient, [4, 8, 12], [[0, 1, 2]] * 5, 12, problem.rate
    )
    assert list(run.models) == [3, 4, 5]
    np.testing.assert_allclose(flat(run.final), list(rounds)[-1][0], rtol=0, atol=1e-10)
