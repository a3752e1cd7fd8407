"""`monitor`, `mode` and `patience`: the best round's model, and the early stop."""

import logging
import math

import pytest
from flwr.app import Array, ArrayRecord
from flwr.serverapp.strategy import FedAvg

from flwr_scaffold import Scaffold, ScaffoldError, ScaffoldStrategy

from .federation import arrays_in, train, warnings_in
from .problems import Network, Quadratic, evaluating

Q = Quadratic()
LOSSES = [0, 5, 3, 4, 2, 6, 2, 7, 8, 1, 9]  # by round. The initial model's does not count.


def scripted(api, rounds, losses=LOSSES, problem=Q, killed_in=None, **options):
    def evaluate(run, number):
        if number == killed_in:
            raise KeyboardInterrupt
        return None if losses[number] is None else (losses[number], {"gain": -losses[number]})

    options = {"monitor": "central/loss"} | options
    return train(api, problem.modded(api), problem.initial(), rounds, evaluate, **options)


def model_of(run, number):
    return [array.tolist() for array in run.models[number].values()]


@pytest.mark.parametrize("options", [{}, {"monitor": "central/gain", "mode": "max"}])
def test_the_first_of_the_best_rounds_is_kept(api, options):
    run = scripted(api, 8, **options)
    assert (run.strategy.best.round, abs(run.strategy.best.value), max(run.metrics)) == (4, 2, 8)
    assert arrays_in(run.strategy.best.model) == model_of(run, 4) != model_of(run, 8)
    if api == "message":
        assert arrays_in(run.result.arrays) == model_of(run, 4)


def test_a_rerun_of_a_stopped_run_trains_only_with_more_patience(api, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    problem = Network(sites=2, steps=1)
    first = scripted(api, 10, problem=problem, patience=3, state_dir=tmp_path)
    assert max(first.metrics) == 7 and "The best round is 4: central/loss 2." in caplog.text
    again = scripted(api, 10, problem=problem, patience=3, state_dir=tmp_path)
    assert not again.metrics and arrays_in(again.strategy.best.model) == model_of(first, 4)
    more = scripted(api, 10, problem=problem, patience=5, state_dir=tmp_path)
    assert list(more.metrics) == [8, 9, 10] and more.strategy.best.round == 9


def test_a_kill_during_the_best_rounds_evaluation_does_not_lose_it(api, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        scripted(api, 8, killed_in=4, state_dir=tmp_path)
    best = scripted(api, 8, state_dir=tmp_path).strategy.best
    assert best.round == 4 and arrays_in(best.model) == model_of(scripted(api, 4), 4)


def test_the_best_model_outlasts_rounds_without_the_monitor(tmp_path):
    first = scripted("message", 5, state_dir=tmp_path)
    unmonitored = scripted("message", 6, monitor=None, state_dir=tmp_path)
    assert arrays_in(unmonitored.result.arrays) == model_of(unmonitored, 6)
    assert arrays_in(scripted("message", 7, state_dir=tmp_path).result.arrays) == model_of(first, 4)


def test_a_federated_metric_can_be_monitored(api):
    """The sites' mean distance from their centres is least where x is between 1 and 2."""
    options = {"monitor": "federated/loss", "patience": 2, "fraction_evaluate": 1.0}
    run = train(api, evaluating(api), Q.initial(), 20, **options)
    assert run.strategy.best.round == 1 and max(run.metrics) == 3 and 1 < run.models[1]["x"] < 2


def test_only_a_round_with_the_metric_can_stop_the_run_and_nan_is_never_best(api):
    run = scripted(api, 9, [None, math.nan, None, 3, None, None, math.nan, 1, 1, 1], patience=1)
    assert run.strategy.best.round == 3 and max(run.metrics) == 6


def test_a_metric_that_never_comes_is_named(api, caplog):
    assert scripted(api, 2, [None] * 3).strategy.best is None
    assert warnings_in(caplog)[-1].startswith("No round gave monitor='central/loss'")


def test_a_misspelt_metric_ends_the_run_after_a_round_that_is_kept(api, tmp_path):
    with pytest.raises(ScaffoldError, match="'central/loss', 'central/gain'"):
        scripted(api, 5, monitor="central/val_loss", state_dir=tmp_path)
    assert list(scripted(api, 3, state_dir=tmp_path).metrics) == [2, 3]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"monitor": "loss"}, "as on_round gets it"),
        ({"monitor": "central/gain"}, 'mode="min" or mode="max"'),
        ({"monitor": None, "patience": 3}, "need a metric"),
        ({"patience": 0}, "greater than 0"),
        ({"monitor": "federated/loss", "quorum": 0.5}, "leave the slow sites out"),
        ({"monitor": "federated/loss"}, "fraction_evaluate above 0"),
    ],
)
def test_what_cannot_be_monitored_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        scripted("message", 1, **options)


def test_a_monitor_needs_its_evaluation_and_our_own_loop():
    arrays = ArrayRecord({"x": Array(Q.initial()["x"])})
    with pytest.raises(ValueError, match="needs an evaluate_fn"):
        Scaffold(monitor="central/loss").start(Q.in_numpy("message"), arrays)
    with pytest.raises(ScaffoldError, match="monitor needs Scaffold's own start"):
        FedAvg.start(Scaffold(monitor="train/loss"), Q.in_numpy("message"), arrays)


def test_a_metric_that_only_some_evaluations_give_can_be_monitored(api):
    def evaluate(run, number):
        return 1.0, {} if number % 3 else {"accuracy": [0.9, 0.5, 0.4][number // 3]}

    run = train(api, Q.in_numpy(api), Q.initial(), 7, evaluate, monitor="central/accuracy")
    assert run.strategy.best.round == 3


def test_a_subclasses_own_central_evaluation_can_be_monitored():
    class Own(ScaffoldStrategy):
        def evaluate(self, server_round, parameters):
            return LOSSES[server_round], {}

    assert scripted("numpy-client", 8, kind=Own).strategy.best.round == 4


@pytest.mark.parametrize(("away", "best"), [({3}, 1), (range(3, 99), 13), ({1}, 2)])
def test_only_means_over_the_same_sites_are_compared(away, best, caplog):
    """Without site 0 the mean distance is always lower. With it, it rises from round 1 on."""
    federation, gone = evaluating("message"), []

    def come_and_go(run, number):
        if number + 1 in away and not gone:
            gone.append(federation.disconnect(0))
        elif number + 1 not in away and gone:
            federation.reconnect(gone.pop())

    options = {"monitor": "federated/loss", "fraction_evaluate": 1.0}
    run = train("message", federation, Q.initial(), 13, come_and_go, **options)
    assert run.strategy.best.round == best
    assert "The sites behind 'federated/loss' have changed" in caplog.text
