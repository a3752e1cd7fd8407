"""`flwr_scaffold.keras.corrected`. `test_keras.py` runs this file once for each back end."""

import cProfile
import json
import sys
import weakref
from contextlib import nullcontext

import keras
import numpy as np
import pytest
import torch
from flwr.clientapp.mod import LocalDpMod
from keras import layers, ops, optimizers
from numpy.testing import assert_allclose

from examples.keras.keras_app import client_app, server_app
from flwr_scaffold import ScaffoldError, read_site_state
from flwr_scaffold.clientapp import ScaffoldMod, uncorrected
from flwr_scaffold.keras import corrected

from .fedavg import fedavg_app
from .federation import Federation, header, train, warnings_in
from .problems import Quadratic
from .sites import expected
from .step_cases import CASES, check, check_with_no_control_yet

Q = Quadratic()
ZERO = {"0": np.zeros((1, 1), np.float32)}


def federate(fit, start, rounds, sites=4, api="message", **options):
    def numbered(site, number, arrays):
        return {str(k): each for k, each in enumerate(fit(site, number, arrays))}, 1

    federation = Federation(fedavg_app(numbered, api, [ScaffoldMod()]), sites)
    return train(api, federation, start, rounds, **options), federation


def line(optimizer, loss="mse", **options):
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, use_bias=False, **options)])
    model.compile(optimizer, loss)
    return model


def fit_q(model, site, arrays):
    """Ten steps of a mean squared error that is problem Q's f_i."""
    inputs = np.full((1, 1), np.sqrt(Q.curvatures[site] / 2), np.float32)
    model.set_weights(arrays)
    for _ in range(10):  # the compiled step of `fit`, without its set-up
        model.train_on_batch(inputs, inputs * Q.centres[site])
    return model.get_weights()


def descend(a, b, draws):
    variables = [keras.Variable(each) for each in (a, b) if each is not None]
    optimizer = optimizers.SGD(1.0)
    for draw in draws:
        gradients = [None if g is None else ops.convert_to_tensor(g) for g in draw]
        corrected(optimizer).apply(gradients, variables)
    return [each.numpy() for each in variables]


@pytest.mark.parametrize("case", CASES)
def test_the_rule_of_a_step(case):
    check(CASES[case], descend)


def test_the_rule_where_the_site_has_no_control_yet():
    check_with_no_control_yet(descend)


def test_a_kept_model_ends_at_the_optimum_beside_a_torch_site(caplog):
    model = line(corrected(optimizers.SGD(0.02)))

    def with_torch(site, arrays):
        x = torch.nn.Parameter(torch.tensor(arrays[0]))
        optimizer = torch.optim.SGD([x], 0.02)
        for _ in range(10):
            x.grad = Q.curvatures[site] * (x.detach() - Q.centres[site])
            optimizer.step()
        return [x.detach().numpy()]

    def fit(site, number, arrays):
        return with_torch(site, arrays) if site == 3 else fit_q(model, site, arrays)

    run, _ = federate(fit, ZERO, 25)
    assert run.final["0"] == pytest.approx(47 / 15, abs=1e-5) and not warnings_in(caplog)
    # Outside a round it is plain SGD again.
    assert fit_q(model, 0, [ZERO["0"]])[0] == pytest.approx(-3 * (1 - 0.98**10), abs=1e-5)


OPTIMIZERS = {
    "momentum": lambda: optimizers.SGD(0.01, momentum=0.9),
    "adamw": lambda: optimizers.AdamW(0.01, weight_decay=0.5),
    "accumulation": lambda: optimizers.Adam(0.01, gradient_accumulation_steps=2),
    "loss scaling": lambda: optimizers.LossScaleOptimizer(optimizers.SGD(0.01), 2.0**126),
    "a fixed scale": lambda: optimizers.SGD(0.01, loss_scale_factor=64.0),
    "clipping": lambda: optimizers.SGD(0.01, clipvalue=3.0),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_control_is_the_mean_of_the_true_gradients(name):
    """The loss is the mean output, so a batch's gradient is its input."""
    inputs = np.float32([[8], [2], [4], [6]])
    model = line(corrected(OPTIMIZERS[name]()), lambda _, outputs: outputs)

    def fit(site, number, arrays):
        model.set_weights(arrays)
        model.fit((1 + site) * inputs, inputs, batch_size=1, shuffle=False, verbose=0)
        return model.get_weights()

    _, federation = federate(fit, {"0": ZERO["0"] + 0.1}, 1, sites=1)
    # At that scale, 8 overflows and is skipped. The scale is then halved, and 4 and 6 fit.
    mean, steps = {"clipping": (2.75, 4), "accumulation": (5, 2), "loss scaling": (4, 3)}.get(
        name, (5, 4)
    )
    state = read_site_state(federation.context(0))
    assert (state.control["0"].item(), state.steps) == (pytest.approx(mean), steps)


@pytest.mark.parametrize(
    "name", ["sgd", "adamw", "nadam", "rmsprop", "adagrad", "adafactor", "ftrl", "lion"]
)
def test_the_site_reports_adam_and_its_kin(name):
    def fit(site, number, arrays):
        corrected(name).apply([ops.ones((1, 1))], [variable := keras.Variable(arrays[0])])
        return {"0": variable.numpy()}, 1

    def spy(message, context, call_next):
        said.append(header(reply := call_next(message, context))["adaptive"])
        return reply

    said = []
    train("message", Federation(fedavg_app(fit, mods=[spy, ScaffoldMod()]), 1), ZERO, 1)
    assert said == [False, name != "sgd"]


def network():
    keras.utils.set_random_seed(0)
    stack = [layers.Embedding(5, 3), layers.Flatten(), layers.Dense(3, trainable=False)]
    stack += [layers.BatchNormalization(), layers.Dense(3), layers.Dense(3), layers.Dense(1)]
    return keras.Sequential([keras.Input((1,), dtype="int32"), *stack])


@pytest.mark.parametrize("built_early", [False, True])
def test_a_new_model_in_each_round_with_frozen_layers_and_batchnorm(built_early, caplog):
    """With one step a round the corrections cancel in the mean, but not at a site."""
    tokens, moves = np.arange(5)[:, None], {}

    def fit(site, number, arrays):
        model = network()
        model.compile(corrected(optimizers.SGD(0.1)), "mse")
        if built_early:
            model.optimizer.build(model.trainable_variables)
        model.set_weights(arrays)
        model.fit(tokens, np.float32(tokens * site), verbose=0)
        moves[site, number] = [x - y for x, y in zip(arrays, model.get_weights(), strict=True)]
        return model.get_weights()

    start = {str(k): each for k, each in enumerate(network().get_weights())}
    run, federation = federate(fit, start, 2, 2, "numpy-client", guard=False)
    trained = [str(k) for k, each in enumerate(network().weights) if each.trainable]
    control = read_site_state(federation.context(0)).control
    assert list(control) == trained == ["0", "3", "4", *map(str, range(7, 13))]
    for name in trained:
        first = [moves[site, 1][int(name)] for site in (0, 1)]
        move = 0.1 * control[name] + (first[1] - first[0]) / 2
        assert_allclose(moves[0, 2][int(name)], move, atol=1e-5)
    assert (run.final["1"] == start["1"]).all() and (run.final["5"] != start["5"]).all()
    assert not warnings_in(caplog)


def test_uncorrected_steps_stay_out_of_the_control():
    model = line(corrected("sgd"), lambda _, outputs: outputs)

    def fit(site, number, arrays):
        model.set_weights(arrays)
        with uncorrected():
            model.train_on_batch(np.float32([[100]]), np.float32([[0]]))
        model.set_weights(arrays)
        model.train_on_batch(np.float32([[site]]), np.float32([[0]]))
        return model.get_weights()

    assert federate(fit, ZERO, 2, sites=2)[0].strategy.control["0"] == 0.5


@pytest.mark.parametrize("then", ["noise", "consent", "an earlier step", "an average", "a mask"])
def test_only_noise_on_the_returned_weights_is_refused(then, caplog):
    def fit(site, number, arrays):
        variable, optimizer = keras.Variable(arrays[0]), corrected(optimizers.SGD(0.02))
        (early,), (last,) = (descend_q(site, optimizer, [variable]) for _ in range(2))
        changed = {"an earlier step": early, "an average": (early + last) / 2, "a mask": 0 * last}
        return {"0": changed.get(then, last + np.random.default_rng(0).normal(size=30))}, 1

    app = fedavg_app(fit, mods=[ScaffoldMod(send_raw_gradients=then == "consent")])
    with refused("ends outside the range") if then == "noise" else nullcontext():
        run = train("message", Federation(app, 2), {"0": np.linspace(-1, 1, 30, dtype="f")}, 2)
        assert run.total("accepted") == 4 and not warnings_in(caplog)


def refused(words):
    return pytest.raises(ScaffoldError, match=f"will not send its gradient.*{words}.*Opacus")


def test_the_average_that_keras_keeps_gets_no_warning(caplog):
    model = line(corrected(optimizers.SGD(0.02, use_ema=True)))

    def fit(site, number, arrays):
        last = fit_q(model, site, arrays)
        model.optimizer.finalize_variable_values(model.trainable_variables)
        assert model.get_weights() != last
        return model.get_weights()

    assert federate(fit, ZERO, 1)[0].total("accepted") == 4 and not warnings_in(caplog)


@pytest.mark.parametrize("inside", ["clips", "keras", "numpy", "after apply", "before apply"])
def test_a_step_of_ones_own_is_refused_if_it_draws_random_numbers(inside, caplog):
    """In the compiled step of a model with dropout, and under a profiler, which must go on."""

    def noise(where, like):
        if inside == "numpy" and where == "keras":
            return np.float32(np.random.normal(size=like.shape))
        return keras.random.normal(like.shape, seed=1) if inside == where else ops.zeros(like.shape)

    class Own(optimizers.SGD):
        def apply(self, gradients, variables=None):
            super().apply([each + noise("before apply", each) for each in gradients], variables)
            for variable in self._trainable_variables:
                variable.assign_add(noise("after apply", variable))

        def update_step(self, gradient, variable, learning_rate):
            gradient = ops.clip(gradient, -1, 1) + noise("keras", gradient)
            super().update_step(gradient, variable, learning_rate)

    stack = [keras.Input((1,)), layers.Dense(1, use_bias=False), layers.Dropout(0.1)]
    (model := keras.Sequential(stack)).compile(corrected(Own()), "mse")
    is_late = inside in ("keras", "numpy", "after apply")
    profiler = cProfile.Profile() if inside == "keras" else nullcontext()
    with profiler as profile:
        with refused("Own draws random numbers") if is_late else nullcontext():
            federate(lambda site, _, arrays: fit_q(model, site, arrays), ZERO, 2, sites=1)
        assert sys.getprofile() is profile
    assert is_late or ("Own has a step of its own" in caplog.text and not warnings_in(caplog))


def test_flowers_dp_mods_are_refused():
    model = line(corrected("sgd"))

    def fit(site, number, arrays):
        return {"0": fit_q(model, site, arrays)[0]}, 1

    app = fedavg_app(fit, mods=[ScaffoldMod(), LocalDpMod(1, 0.01, 1, 1e-5)])
    with pytest.raises(ScaffoldError, match="LocalDpMod would corrupt"):
        train("message", Federation(app, 1), ZERO, 1)


def test_a_model_that_is_thrown_away_is_not_kept_alive():
    made = []

    def fit(site, number, arrays):
        variable, optimizer = keras.Variable(arrays[0]), corrected("sgd")
        optimizer.apply([ops.ones((1, 1))], [variable])
        made.append(weakref.ref(optimizer))
        return [variable.numpy()]

    federate(fit, ZERO, 4, sites=1)
    assert [each() for each in made[:2]] == [None, None]


@pytest.mark.parametrize("scaled", [False, True])
def test_a_saved_model_keeps_its_optimisers_state(scaled, tmp_path):
    def optimizer():
        inner = optimizers.SGD(0.02, momentum=0.5)
        return optimizers.LossScaleOptimizer(inner) if scaled else inner

    model, plain = line(corrected(optimizer())), line(optimizer())
    weights = fit_q(model, 0, [ZERO["0"]])
    model.save(tmp_path / "model.keras"), model.save_weights(tmp_path / "model.weights.h5")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    corrected(loaded.optimizer)
    fit_q(model, 1, weights), model.load_weights(tmp_path / "model.weights.h5")
    right = fit_q(plain, 0, fit_q(plain, 0, [ZERO["0"]]))
    assert_allclose([fit_q(each, 0, weights) for each in (loaded, model)], [right] * 2, 1e-5)


def test_outside_a_round_a_variable_with_no_gradient_is_left_alone():
    def steps(wrap):
        variables = [keras.Variable([1.0]) for _ in range(3)]
        variables[2].overwrite_with_gradient = True
        optimizer, one = wrap(optimizers.AdamW(0.1, weight_decay=0.5)), ops.ones(1)
        for gradients in [one, one, 5 * one], [one, None, None], [one, -one, None]:
            optimizer.apply(gradients, variables)
        return [each.numpy() for each in variables]

    assert_allclose(steps(corrected), steps(lambda plain: plain), 1e-6)


@pytest.mark.parametrize("is_kept", [False, True])
def test_batchnorm_may_stay_at_the_site(is_kept, caplog):
    """Its beta starts as zeros, like the next layer's bias."""
    models, inputs = {}, np.float32([[0, 1], [1, 3], [2, -1]])

    def make():
        keras.utils.set_random_seed(0)
        stack = [layers.Dense(4), layers.BatchNormalization(), layers.Dense(4), layers.Dense(1)]
        model = keras.Sequential([keras.Input((2,)), *stack])
        model.compile(corrected(optimizers.SGD(0.02)), "mse")
        return model

    def shared(model):
        return [each for k in (0, 2, 3) for each in model.layers[k].weights]

    def fit(site, number, arrays):
        model = models[site] = models[site] if is_kept and site in models else make()
        for variable, array in zip(shared(model), arrays, strict=True):
            variable.assign(array)
        model.train_on_batch(inputs, inputs[:, :1] + site)
        return [each.numpy() for each in shared(model)]

    start = {str(k): each.numpy() for k, each in enumerate(shared(make()))}
    run, _ = federate(fit, start, 2, sites=2)
    assert run.total("accepted") == 4 and len(run.strategy.control) == 6 and not warnings_in(caplog)


def descend_q(site, optimizer, variables):
    for _ in range(10):
        optimizer.apply([Q.curvatures[site] * (x - Q.centres[site]) for x in variables], variables)
    return [each.numpy() for each in variables]


def test_each_optimiser_of_a_multi_optimizer_is_corrected():
    def fit(site, number, arrays):
        variables = [keras.Variable(each) for each in arrays]
        inner = {id(each): optimizers.SGD(0.02) for each in variables}
        several = corrected(optimizers.MultiOptimizer(lambda variable: inner[id(variable)]))
        return descend_q(site, several, variables)

    run, _ = federate(fit, {"0": np.float32([0]), "1": np.float32([1])}, 2)
    assert [each.item() for each in run.final.values()] == [after_two_rounds(k) for k in (0, 1)]


def after_two_rounds(start):
    return pytest.approx(expected("mod", 2, float(start)).expected, abs=1e-5)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="needs TensorFlow's back end")
def test_a_raw_tensorflow_variable():
    import tensorflow

    def fit(site, number, arrays):
        return descend_q(site, corrected(optimizers.SGD(0.02)), [tensorflow.Variable(arrays[0])])

    assert federate(fit, ZERO, 2)[0].final["0"].item() == after_two_rounds(0)


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="needs JAX's back end")
@pytest.mark.parametrize("writes_back", [False, True])
def test_a_stateless_loop_must_write_the_optimisers_state_back(writes_back):
    def fit(site, number, arrays):
        optimizer = corrected(optimizers.SGD(0.02))
        optimizer.build([variable := keras.Variable(arrays[0])])
        weights, state = [variable.value], [each.value for each in optimizer.variables]
        for _ in range(10):
            gradient = Q.curvatures[site] * (weights[0] - Q.centres[site])
            weights, state = optimizer.stateless_apply(state, [gradient], weights)
        optimizer.set_weights(state if writes_back else [])
        return [np.asarray(weights[0])]

    if writes_back:
        assert federate(fit, ZERO, 2)[0].final["0"].item() == after_two_rounds(0)
    else:
        with pytest.raises(ScaffoldError, match="After stateless_apply, assign"):
            federate(fit, ZERO, 1)


def test_a_site_with_too_few_batches_to_accumulate_has_nothing_to_train():
    def fit(site, number, arrays):
        optimizer = optimizers.SGD(gradient_accumulation_steps=5 + 90 * site)
        return {"0": fit_q(line(corrected(optimizer)), site, arrays)[0]}, 1

    def spy(message, context, call_next):
        steps.append(header(reply := call_next(message, context)).get("steps"))
        return reply

    steps = []
    train("message", Federation(fedavg_app(fit, mods=[spy, ScaffoldMod()]), 2), ZERO, 1)
    assert sorted(steps[2:]) == [0, 2]


def forgets_the_line(site, number, arrays):
    return fit_q(line("sgd"), site, arrays)


def forgets_the_weights(site, number, arrays):
    return fit_q(line(corrected("sgd")), site, [arrays[0] + 1])


def restores_all_of_the_optimiser(site, number, arrays):
    model = line(corrected("sgd"))
    model.optimizer.build(model.trainable_variables)
    model.optimizer.set_weights([np.zeros(each.shape) for each in model.optimizer.variables])
    return fit_q(model, site, arrays)


def steps_some_variables(site, number, arrays):
    variables, optimizer = [keras.Variable(arrays[0]), keras.Variable([1.0])], corrected("sgd")
    optimizer.build(variables)
    optimizer.apply([ops.ones((1, 1))], variables[:1])


@pytest.mark.parametrize(
    ("fit", "words"),
    [
        (forgets_the_line, r"model.compile\(corrected\(optimizer\)"),
        (forgets_the_weights, "Call set_weights before fit"),
        (restores_all_of_the_optimiser, "overwrote the optimiser's variables"),
        (steps_some_variables, "compile the model again"),
    ],
)
def test_what_cannot_be_corrected_is_named(fit, words):
    with pytest.raises(ScaffoldError, match=words):
        federate(fit, ZERO, 1, sites=1)


def test_the_example_learns_every_sites_digits(tmp_path):
    config = {"controls": True, "rounds": 6, "sites": 3, "learning-rate": 0.05}
    Federation(client_app.app, 3, config | {"output": str(tmp_path)}).serve(server_app.app)
    last = json.loads((tmp_path / "history.jsonl").read_text().splitlines()[-1])
    assert len(last["sites"]) == 3 and last["metrics"]["accuracy"] > 0.5


def test_a_missing_gradient_touches_nothing_else_whatever_the_number_of_variables():
    """With 11 variables, plain SGD has as many of its own, which are not the variables' moments."""

    def fit(site, number, arrays):
        variables = list(map(keras.Variable, arrays))
        gradients = [None if place == 6 else ops.ones((place + 1,)) for place in range(11)]
        corrected(optimizers.SGD(1.0)).apply(gradients, variables)
        return [ops.convert_to_numpy(variable) for variable in variables]

    start = {str(place): np.full(place + 1, place, np.float32) for place in range(11)}
    run, _ = federate(fit, start, 1, sites=1)
    assert run.strategy.control["0"] == 1 and run.final["0"] == -1
