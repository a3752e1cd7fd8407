"""`correct_gradients` on trees and tensors, and the rule of a step in NumPy, JAX and torch."""

import subprocess
import sys
from collections import OrderedDict, deque, namedtuple
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx
from flax.core import freeze

from flwr_scaffold import ScaffoldError
from flwr_scaffold.clientapp import ScaffoldMod, correct_gradients

from .fedavg import fedavg_app
from .federation import Federation, train
from .step_cases import CASES, check, check_with_no_control_yet


def by_hand(wrap):
    def descend(a, b, draws):
        arrays = [a] if b is None else [a, b]
        for draw in draws:
            gradients = correct_gradients([None if g is None else wrap(g) for g in draw])
            assert {type(each) for each in gradients} == {type(wrap(draw[0]))}
            arrays = [x - np.asarray(g) for x, g in zip(arrays, gradients, strict=True)]
        return arrays

    return descend


def with_a_torch_optimiser(a, b, draws):
    parameters = [torch.nn.Parameter(torch.tensor(each)) for each in (a, b) if each is not None]
    optimizer = torch.optim.SGD(parameters, 1.0)
    for draw in draws:
        for parameter, gradient in zip(parameters, draw, strict=True):
            parameter.grad = None if gradient is None else torch.tensor(gradient)
        optimizer.step()
    return [each.detach().numpy() for each in parameters]


LIBRARIES = {
    "numpy": by_hand(np.asarray),
    "jax": by_hand(jax.numpy.asarray),
    "tensors": by_hand(torch.tensor),
    "torch.optim": with_a_torch_optimiser,
}


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("case", CASES)
def test_the_rule_of_a_step(case, library):
    """`keras_cases.py` holds Keras to the same table."""
    check(CASES[case], LIBRARIES[library])


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_rule_where_the_site_has_no_control_yet(library):
    check_with_no_control_yet(LIBRARIES[library])


Layer = namedtuple("Layer", "kernel bias")


@jax.tree_util.register_dataclass
@dataclass
class Module:
    kernel: object
    bias: object


def flax(k0, b0, k1, b1):
    return {
        "params": {"Dense_0": {"bias": b0, "kernel": k0}, "Dense_1": {"bias": b1, "kernel": k1}}
    }


SHAPES = {"k0": (2, 3), "b0": (3,), "k1": (3, 3), "b1": (3,)}
PATHS = ["Dense_0/kernel", "Dense_0/bias", "Dense_1/kernel", "Dense_1/bias"]
IN_ORDER = "k0 b0 k1 b1"
TREES = {  # a tree, the order in which the server has its arrays, and their names if they have any
    "flax, by jax.tree.leaves": (flax, "b0 k0 b1 k1", None),
    "flax, by path": (flax, IN_ORDER, PATHS),
    "named tuples": (lambda k0, b0, k1, b1: (Layer(k0, b0), Layer(k1, b1)), IN_ORDER, None),
    "named tuples, by field": (
        lambda k0, b0, k1, b1: [Layer(k0, b0), Layer(k1, b1)],
        "b1 k1 b0 k0",
        ["1.bias", "1.kernel", "0.bias", "0.kernel"],
    ),
    "registered classes": (lambda k0, b0, k1, b1: [Module(k0, b0), Module(k1, b1)], IN_ORDER, None),
    "an empty named tuple": (lambda k0, k1, **_: [k0, optax.MaskedNode(), k1], IN_ORDER, None),
    "by insertion": (lambda **each: OrderedDict(each), IN_ORDER, None),
    "by shape": (lambda k0, k1, **_: {"a": k1, "b": k0, "c": None}, IN_ORDER, None),
}


def run_on(tree, order, names=None, shapes=SHAPES, wrap=jax.numpy.asarray):
    """Each array's gradient is its own number, times 1 at one site and 3 at the other."""
    order, returned = order.split(), []
    start = {
        name: np.zeros(shapes[key], np.float32)
        for name, key in zip(names or map(str, range(len(order))), order, strict=True)
    }

    def gradients(scale):
        full = {k: np.full(shapes[k], scale * (1 + order.index(k)), np.float32) for k in shapes}
        return tree(**{key: wrap(each) for key, each in full.items()})

    def fit(site, number, arrays):
        returned.append(correct_gradients(gradients(1 + 2 * site)))
        return dict(zip(start, arrays, strict=True)), 1

    federation = Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 2)
    run = train("message", federation, start, 2, guard=False)
    return run.strategy.control, list(start), returned[-1], gradients(2)


@pytest.mark.parametrize("name", TREES)
def test_a_tree_comes_back_as_it_was_with_each_leaf_corrected(name):
    control, names, returned, mean = run_on(*TREES[name])
    assert jax.tree.structure(returned) == jax.tree.structure(mean)
    for ours, expected in zip(jax.tree.leaves(returned), jax.tree.leaves(mean), strict=True):
        assert isinstance(ours, jax.Array) and ours.dtype == np.float32
        np.testing.assert_array_equal(ours, expected)
    assert control and all((control[k] == 2 * (1 + names.index(k))).all() for k in control)


def flax_tree(api):
    """The parameters of twelve layers of one shape."""
    if api == "nnx":
        layers = [nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for _ in range(12)]
        return nnx.state(nnx.Sequential(*layers), nnx.Param)
    model = linen.Sequential([linen.Dense(2) for _ in range(12)])
    return freeze(model.init(jax.random.key(0), np.ones(2)))


@pytest.mark.parametrize("naming", ["by order", "by path", "by keystr"])
@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_flax_itself(api, naming):
    found, structure = jax.tree.flatten_with_path(flax_tree(api))
    options = {"simple": True, "separator": "/"} if naming == "by path" else {}
    names = [jax.tree_util.keystr(path, **options).removesuffix("/value") for path, _ in found]
    shapes = {f"leaf{k}": leaf.shape for k, (_, leaf) in enumerate(found)}
    step = 1 if naming == "by order" else -1  # names must be enough
    order, names = " ".join(list(shapes)[::step]), None if step == 1 else names[::step]

    def tree(**leaves):
        return structure.unflatten(leaves.values())

    control, names, returned, mean = run_on(tree, order, names, shapes)
    assert jax.tree.structure(returned) == structure
    np.testing.assert_equal(*(list(map(np.array, jax.tree.leaves(k))) for k in (returned, mean)))
    assert all((control[name] == 2 * (1 + place)).all() for place, name in enumerate(names))


def test_bfloat16_gradients_work_and_a_returned_array_is_named():
    def fit(site, number, arrays):
        (step,) = correct_gradients([jax.numpy.full(1, site + 1.0, "bfloat16")])
        return {"x": np.asarray(arrays[0] - step, returned)}, 1

    federation, returned = Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 2), "float32"
    assert train("message", federation, {"x": np.float32([0])}, 2, guard=True).final["x"] == -3
    returned = "bfloat16"
    with pytest.raises(ScaffoldError, match="Flower cannot carry bfloat16"):
        train("message", federation, {"x": np.float32([0])}, 1)


@pytest.mark.parametrize(
    ("tree", "order"),
    [
        (lambda p, q: {"z": p, "a": q}, "p q"),  # sorted, or as inserted?
        (lambda p, q: [p], "p q"),
    ],
)
def test_a_tree_that_fits_in_two_ways_is_refused(tree, order):
    with pytest.raises(ScaffoldError, match=r"could belong to the array '.' or to '.'"):
        run_on(tree, order, shapes={"p": (2,), "q": (2,)})


@pytest.mark.parametrize("wrap", [np.array, lambda g: deque([np.array(g)]), lambda g: [tuple(g)]])
def test_a_bare_array_any_sequence_and_plain_numbers_are_trees_too(wrap):
    def fit(site, number, arrays):
        gradient = np.ravel(correct_gradients(wrap([site, 1.0])))
        return {"x": arrays[0] - gradient}, 1

    federation = Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 2)
    run = train("message", federation, {"x": np.zeros(2)}, 2)
    assert list(run.strategy.control["x"]) == [0.5, 1] and list(run.final["x"]) == [-1, -2]


def test_nothing_but_none_is_not_fedavg_in_silence():
    def fit(site, number, arrays):
        correct_gradients([None])
        return {"x": arrays[0] + 1}, 1

    with pytest.raises(ScaffoldError, match="given no gradient"):
        train("message", Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 1), {"x": np.ones(1)}, 1)


def test_inside_jit_it_says_where_it_belongs():
    def fit(site, number, arrays):
        jax.jit(correct_gradients)(list(arrays))

    with pytest.raises(ScaffoldError, match="Call it outside jit"):
        train("message", Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 1), {"x": np.ones(1)}, 1)


def test_tensors_keep_their_device_and_dtype_and_no_step_reads_them():
    seen = []

    def fit(site, number, arrays):
        device = "cpu" if number == 1 else "meta"  # which holds no values to read
        gradient = torch.full((2,), site + 1.0, dtype=torch.bfloat16, device=device)
        seen.append(correct_gradients({"x": gradient})["x"])
        if number == 2:
            raise InterruptedError
        return {"x": arrays[0]}, 1

    federation = Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 2)
    train("message", federation, {"x": np.ones(2, np.float32)}, 2, guard=True)
    assert [(each.device.type, each.dtype) for each in seen[2:]] == [("meta", torch.bfloat16)] * 2


LATE_IMPORT = """
import sys
import numpy as np
from flwr_scaffold.clientapp import ScaffoldMod
from tests.fedavg import fedavg_app
from tests.federation import Federation, train

def fit(site, number, arrays):
    import importlib.util
    assert importlib.util.find_spec("torch")  # as libraries do, to see whether it is there
    import torch
    x = torch.nn.Parameter(torch.tensor(arrays[0]))
    x.grad = torch.tensor([site + 1.0], dtype=x.dtype)
    torch.optim.SGD([x], 0.1).step()
    return {"x": x.detach().numpy()}, 1

assert "torch" not in sys.modules
run = train("message", Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 2), {"x": np.ones(1)}, 1)
assert run.strategy.control["x"] == 1.5
assert not [each for each in sys.meta_path if "flwr_scaffold" in type(each).__module__]
"""


def test_a_handler_may_import_torch_itself():
    subprocess.run([sys.executable, "-c", LATE_IMPORT], cwd=Path(__file__).parents[1], check=True)


def test_scikit_learns_solvers_are_named_with_the_recipe():
    from sklearn.linear_model import LinearRegression

    def fit(site, number, arrays):
        return {"x": LinearRegression().fit([[0], [1]], [0, site]).coef_}, 2

    with pytest.raises(
        ScaffoldError, match=r"scikit-learn's solvers give no gradients.*convert.md"
    ):
        train("message", Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 2), {"x": np.ones(1)}, 1)
