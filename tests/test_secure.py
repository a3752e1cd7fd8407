"""Secure aggregation, through Flower's real SecAgg+ workflow and mod."""

import random
import re
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import bytes_to_ndarray
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

from flwr_scaffold import ScaffoldError
from flwr_scaffold._cli import main
from flwr_scaffold._core import contribution
from flwr_scaffold.clientapp import ScaffoldMod, correct_gradients
from flwr_scaffold.serverapp import Scaffold

from .federation import Federation, Training, after, header, site_of, train, warnings_in
from .problems import Network, Quadratic
from .sites import descend, federate, loss

SECURE = {"secure_aggregation": True}
START = {"x": np.zeros(1)}


def run_securely(federation, rounds, after_round=None, initial=START, **options):
    return train("message", federation, initial, rounds, after_round, **SECURE, **options)


def stage(message):
    return message.content.get("secaggplus_configs", {}).get("stage")


@dataclass
class Bowls:
    """f_i = Σ_j h_ij (x_j − a_ij)² / 2, with weights and a metric that differ by site."""

    curvatures: np.ndarray
    centres: np.ndarray
    examples: np.ndarray

    def __post_init__(self):
        self.controls = {}  # each site's mean gradient in its latest try
        self.initial = {"x": np.zeros(self.centres.shape[1])}

    @classmethod
    def random(cls, sites, size):
        generator = np.random.default_rng(0)
        shape = sites, size
        weights = generator.integers(1000, 9000, sites)
        return cls(generator.uniform(3, 8, shape), generator.normal(0, 3, shape), weights)

    def optimum(self, sites=slice(None)):
        pulls = (self.examples[:, None] * self.curvatures)[sites]
        return (pulls * self.centres[sites]).sum(0) / pulls.sum(0)

    def federation(self, sites=None, **options):
        app = ClientApp(mods=[ScaffoldMod(**SECURE | options)])

        @app.train()
        def handle(message, context):
            site, x, draws = site_of(context), message.content["arrays"]["x"].numpy(), []
            for _ in range(10):
                draws.append(self.curvatures[site] * (x - self.centres[site]))
                x = x - 0.02 * correct_gradients({"x": draws[-1]})["x"]
            self.controls[site] = np.mean(draws, 0)
            metrics = {
                "num-examples": int(self.examples[site]),
                "score": 0.37 + site,
                "pair": [site, 1],
            }
            content = {"arrays": ArrayRecord({"x": Array(x)}), "metrics": MetricRecord(metrics)}
            return Message(RecordDict(content), reply_to=message)

        return Federation(app, len(self.examples) if sites is None else sites)


def problem_q():
    return Bowls(np.array([[1.0], [2], [4], [8]]), np.array([[-3.0], [1], [2], [5]]), np.ones(4))


def assert_c_is_exact(problem, run, counted):
    """`counted` has each site's control from the last sum that it was in."""
    number = max(run.models)
    heard = [int(site) for site, each in run.strategy.members.items() if each.last_heard == number]
    counted |= {site: problem.controls[site] for site in heard}
    mean = np.average(list(counted.values()), 0, problem.examples[list(counted)])
    assert_allclose(run.strategy.control["x"], mean, rtol=0, atol=1e-5)


def test_without_faults_it_follows_the_plain_mode():
    problem, counted = Bowls.random(4, 3), {}
    options = {"server_momentum": 0.5, "average": True, "guard": True}

    def check(run, number):
        return number and assert_c_is_exact(problem, run, counted)

    secure = run_securely(problem.federation(), 6, check, problem.initial, **options)
    plain = train(
        "message", problem.federation(secure_aggregation=False), problem.initial, 6, **options
    )
    for number in range(1, 7):
        assert_allclose(secure.models[number]["x"], plain.models[number]["x"], rtol=0, atol=1e-5)
        for name in "score", "pair", "scaffold/client-drift", "scaffold/control-spread":
            assert secure.metrics[number][name] == pytest.approx(
                plain.metrics[number][name], rel=1e-4
            )
    assert secure.metrics[6]["scaffold/correction-kept"] == pytest.approx(
        plain.metrics[6]["scaffold/correction-kept"], rel=1e-4
    )


def test_a_network_with_batch_norm_can_be_reported_and_exported(tmp_path, capsys):
    problem, folder = Network(sites=3, steps=3), tmp_path / "run"
    plain = train("message", problem.modded("message"), problem.initial(), 3)
    federation = problem.modded("message", **SECURE)
    secure = run_securely(federation, 3, initial=problem.initial(), state_dir=folder)
    assert main(["export", str(folder), "--output", str(tmp_path / "model")]) == 0
    for name, array in load_file(tmp_path / "model").items():
        assert array.dtype == plain.final[name].dtype
        assert_allclose(array, plain.final[name], rtol=0, atol=1e-5)
    assert main(["report", str(folder), "--output", str(tmp_path / "figure.png")]) == 0
    assert "secure aggregation hides each site's weight" in capsys.readouterr().out
    assert secure.strategy.members["0"].weight is None
    with pytest.raises(ScaffoldError, match="which secure aggregation hides"):
        secure.strategy.check_control()


class KilledError(Exception):
    pass


@pytest.mark.parametrize(
    ("problem", "fraction", "rounds"),
    [(problem_q(), 0.75, 56), (Bowls.random(5, 10), 0.8, 36)],
    ids=["q", "vector"],
)
def test_drop_outs_wipes_and_kills_end_at_the_optimum(problem, fraction, rounds, tmp_path):
    """A wiped site trains once uncorrected, so the wipes end first. The other faults never do."""
    federation, chance, dropped, kills = (
        problem.federation(),
        random.Random(1),
        set(),
        [4, rounds - 9],
    )
    sites = sorted(range(len(problem.examples)))
    dice = {site: random.Random(site) for site in sites}

    def respond(site, message, context):
        reply = federation.handle(message, context)
        if stage(message) and dice[site].random() < 0.054:  # a fifth, over the four stages
            dropped.add(stage(message))
            return None
        if stage(message) == "unmask" and run.models and kills and max(run.models) >= kills[0]:
            kills.pop(0)
            raise KilledError  # the sites have stored this round, and the server has not
        return reply

    def wipe(_, number):
        if number in (3, 7):
            federation.restart(chance.choice(sites), same_node_id=number == 3)

    federation.respond = respond
    for _ in range(3):
        options = {**SECURE, "fraction": fraction, "seed": 0, "state_dir": tmp_path}
        run = Training("message", problem.initial, options)
        try:
            run.run(federation, rounds, wipe)
        except KilledError:
            continue
    assert len(dropped) == 4 and not kills and max(run.models) == rounds
    assert_allclose(run.final["x"], problem.optimum(), rtol=0, atol=1e-5)


def test_a_resume_under_a_new_run_id_finds_the_sites_state(tmp_path):
    problem = Bowls.random(3, 2)
    whole = run_securely(problem.federation(), 4, initial=problem.initial)
    for rounds in 2, 4:
        federation = problem.federation(state_dir=tmp_path / "sites")
        run = run_securely(federation, rounds, initial=problem.initial, state_dir=tmp_path / "run")
    assert np.array_equal(run.final["x"], whole.final["x"])


def test_joiners_enter_three_at_a_time_and_a_leaver_leaves_c(caplog):
    problem, counted = Bowls.random(6, 2), {}
    federation = problem.federation(sites=3)
    events = {
        1: lambda _: [federation.connect(site) for site in (3, 4)],
        2: lambda _: federation.connect(5),
        4: lambda run: (run.strategy.retire(0), counted.pop(0)),
    }

    def check(run, number):
        if number:
            heard = {
                int(k) for k, each in run.strategy.members.items() if each.last_heard == number
            }
            counted.update({site: problem.controls[site] for site in heard})
            assert_c_is_exact(problem, run, counted)
        after(events)(run, number)

    run = run_securely(federation, 5, check, problem.initial)
    assert [each["scaffold/accepted"] for each in run.metrics.values()] == [3, 3, 6, 6, 5]
    assert caplog.text.count("waiting: Under secure aggregation, sites join 3") == 1


def test_a_site_that_is_not_finite_drops_out_and_the_rest_go_on(caplog):
    problem = Bowls.random(4, 2)
    problem.centres[3] = np.nan
    run = run_securely(problem.federation(), 1, initial=problem.initial)
    plain = problem.federation(sites=3, secure_aggregation=False)
    assert_allclose(
        run.final["x"], train("message", plain, problem.initial, 1).final["x"], atol=1e-9
    )
    assert "Site '3' dropped out: Its update holds NaN" in caplog.text


def test_values_that_outgrow_the_range_are_not_clipped(caplog):
    def results(**mode):
        problem = Bowls.random(3, 2)
        jump = after({2: lambda _: problem.centres.__imul__(1e6)})
        return train("message", problem.federation(**mode), problem.initial, 3, jump, **mode).final

    assert_allclose(results(**SECURE)["x"], results(secure_aggregation=False)["x"], rtol=1e-9)
    assert "dropped out" not in caplog.text


@pytest.mark.parametrize("masked", [True, False])
def test_no_single_sites_part_reaches_the_server(masked, monkeypatch, tmp_path):
    problem, parts, heard = Bowls.random(3, 4), [], []
    encode = contribution.encode
    monkeypatch.setattr(
        contribution, "encode", lambda *given: (parts.append(encode(*given)), parts[-1])[1]
    )
    if not masked:
        for module in (
            "flwr.client.mod.secure_aggregation.secaggplus_mod",
            "flwr.server.workflow.secure_aggregation.secaggplus_workflow",
        ):
            no_mask = lambda _, __, shapes: [np.zeros(each, np.int64) for each in shapes]  # noqa: E731
            monkeypatch.setattr(sys.modules[module], "pseudo_rand_gen", no_mask)
    federation, secrets = problem.federation(), []

    def respond(site, message, context):
        reply = federation.handle(message, context)
        heard.extend(value for record in reply.content.values() for value in record.values())
        if header(message).get("task") == "sum":
            secrets.extend(
                [*problem.controls[site], *problem.controls[site] * problem.examples[site]]
            )
            secrets.extend([problem.examples[site], 0.37 + site])
        return reply

    federation.respond = respond
    run_securely(federation, 2, initial=problem.initial, state_dir=tmp_path)
    heard = [each for value in heard for each in (value if isinstance(value, list) else [value])]
    heard = [each.data if isinstance(each, Array) else each for each in heard]
    blobs = [each for each in heard if isinstance(each, bytes)]
    arrays = [bytes_to_ndarray(each) for each in blobs if each.startswith(b"\x93NUMPY")]
    arrays += load_file(tmp_path / "checkpoint.safetensors").values()
    stored = [path.read_bytes().decode("latin-1") for path in tmp_path.rglob("*.*")]
    texts = " ".join([*stored, *(str(each) for each in heard if not isinstance(each, bytes))])
    numbers = np.concatenate(
        [np.array(re.findall(r"(?<!\w)-?\d+\.?\d*(?!\w)", texts), float), *map(np.ravel, arrays)]
    )

    assert len(parts) == 6 and not np.isclose(numbers[:, None], secrets, rtol=1e-6, atol=0).any()
    digits = [each - contribution.DIGIT for each in arrays]
    in_the_clear = sum(np.array_equal(each, part) for each in digits for part in parts)
    assert in_the_clear == (0 if masked else 6)


def test_the_two_sides_must_agree():
    problem = Quadratic()
    with pytest.raises(ScaffoldError, match=r"ScaffoldMod\(secure_aggregation=True\)"):
        run_securely(problem.modded("message"), 1)
    with pytest.raises(ScaffoldError, match=r"ScaffoldMod\(secure_aggregation=True\)"):
        run_securely(problem.federation("message"), 1)
    with pytest.raises(ScaffoldError, match=r"Scaffold\(secure_aggregation=True\)"):
        train("message", problem.modded("message", **SECURE), START, 1)


def test_a_secure_site_answers_no_plain_instruction():
    problem = problem_q()
    federation = problem.federation(secure_aggregation=False)
    switch = after(
        {
            1: lambda _: (
                setattr(federation, "app", problem.federation().app),
                problem.controls.clear(),
            )
        }
    )
    run = train("message", federation, START, 2, switch)
    assert run.metrics[2]["scaffold/accepted"] == 0 and not problem.controls


@pytest.mark.parametrize("sites", [2, 1024])
def test_too_few_or_too_many_sites_are_refused(sites):
    with pytest.raises(ScaffoldError, match=f"needs 3 to 1,023 sites, and {sites:,} have"):
        run_securely(problem_q().federation(sites), 1)


def test_what_cannot_work_says_so():
    with pytest.raises(ValueError, match="drop bits or secure_aggregation"):
        Scaffold(bits=8, **SECURE)
    with pytest.raises(ValueError, match=r"serverapp.Scaffold\(secure_aggregation=True\)"):
        Training("numpy-client", START, SECURE)
    with pytest.raises(ValueError, match="keeps no anchors"):
        ScaffoldMod(anchors="full", **SECURE)
    assert Scaffold(**SECURE).fraction_evaluate == 0  # its metrics would travel in the clear


def test_a_site_that_a_fresh_sum_leaves_out_is_named_and_then_costs_one_more_try(caplog):
    federation, tries = problem_q().federation(), []

    def respond(site, message, context):
        if (asked := header(message)).get("task") == "sum":
            tries.extend([asked["round"]] * (site == 0))
            if site == 3 and asked["round"] > 1:
                return None
        return federation.handle(message, context)

    federation.respond = respond
    run_securely(federation, 4, after({1: lambda _: federation.restart(1)}))
    assert caplog.text.count("Site '3' missed a fresh sum") == 1 and tries.count(4) == 2


def test_a_gradient_that_is_mostly_zero_drops_no_site_from_a_secure_sum(caplog):
    def loop(p, optimizer, site, number):
        used = site == 0 and number % 3 == 0
        descend(optimizer, lambda: loss(p["x"], site) + used * loss(p["y"], site))

    run = federate(loop, {"x": [0.0], "y": [0.5]}, 7, mod=SECURE, **SECURE)
    assert run.total("accepted") == 28 and not warnings_in(caplog)


def test_a_model_too_large_for_a_secure_sum_is_refused_at_the_start():
    federation = Quadratic().in_numpy("message", **SECURE)
    with pytest.raises(ScaffoldError, match=r"45.0 M values.*room for 43.8 M"):
        train("message", federation, {"x": np.zeros(45_000_000, np.float16)}, 1, **SECURE)
    assert not federation.sent
