"""What a step must be like to be quick on an accelerator, checked on torch's meta device."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torchgen
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flwr_scaffold import ScaffoldError
from flwr_scaffold._site.gradients import GradientCorrector
from flwr_scaffold._site.training import Correction
from flwr_scaffold._torch.corrector import Corrector
from flwr_scaffold._torch.gradients import OnDevice
from flwr_scaffold._torch.hooks import Hooks
from flwr_scaffold._torch.tensors import dot

from .federation import train
from .problems import Network

SHAPES = {"kernel": (4, 3, 2, 2), "other": (5, 4, 3, 3), "bias": (4,)}


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.seen.append((function.overloadpacket.__name__, args, result))
        return result


class Idle(torch.optim.Optimizer):
    def step(self):
        pass


def takes_the_fast_path(name, args):
    """The conditions of `can_use_fast_route` in ATen's ForeachUtils.h."""
    lists = [each for each in args if isinstance(each, list | tuple)]
    scalars = [each for each in args if isinstance(each, torch.Tensor)]
    kinds = [{(each.device, each.dtype) for each in part} for part in [*lists, scalars] if part]
    one_kind = all(len(each) == 1 for each in kinds) and (
        name == "_foreach_copy_" or len(set.union(*kinds)) == 1
    )
    rows = zip(*lists, strict=True)
    return one_kind and all(len({(each.shape, each.stride()) for each in row}) == 1 for row in rows)


def calls_of_a_step(devices, dtype, memory_format, scaled, guard):
    def arrays(value):
        return {name: np.full(shape, value, np.float32) for name, shape in SHAPES.items()}

    names = {}
    for (name, shape), device in zip(SHAPES.items(), devices, strict=True):
        layout = memory_format if len(shape) == 4 else torch.contiguous_format
        tensor = torch.empty(shape, dtype=dtype, device=device, memory_format=layout)
        names[tensor.requires_grad_()] = name
    correction = Correction(
        model=arrays(0),
        global_control=arrays(1),
        control=arrays(2),
        enabled=True,
        guard=guard,
        keeps_anchors=True,
    )
    optimizer = Idle(names, {})
    with Hooks(Corrector(correction, names.get), optimizer, refuses_noise=False).installed():
        for _ in range(2):
            for parameter in names:
                parameter.grad = torch.ones_like(parameter)
            if scaled:  # as GradScaler prepares a fused optimiser
                optimizer.found_inf = torch.zeros((), device=devices[-1])
                optimizer.grad_scale = torch.ones((), device=devices[-1])
            with Calls() as calls:
                optimizer.step()
    return calls.seen


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_step_keeps_to_the_fast_path(dtype, memory_format, scaled, guard):
    calls = calls_of_a_step(["meta"] * 3, dtype, memory_format, scaled, guard)
    names = [name for name, _, _ in calls]
    tensors = [each for each in tree_leaves(calls) if isinstance(each, torch.Tensor)]
    assert "_foreach_add_" in names and "_local_scalar_dense" not in names
    assert all(each.is_meta and each.dtype != torch.float64 for each in tensors)
    slow = [n for n, args, _ in calls if "_foreach" in n and not takes_the_fast_path(n, args)]
    assert not slow and names.count("masked_fill_") <= 1


def test_a_scaled_step_on_two_devices():
    calls = calls_of_a_step(["meta", "cpu", "cpu"], torch.float32, torch.channels_last, True, False)
    for name, args, _ in calls:
        devices = {each.device for each in tree_leaves(args) if isinstance(each, torch.Tensor)}
        assert len(devices) <= 1, name


def test_scaffold_client_asks_for_float64_on_the_host_alone():
    """Apple's MPS has none."""
    moved = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function.__name__ == "cpu":
                moved.append(result)
            assert function.__name__ != "double" or any(args[0] is each for each in moved)
            return result

    class Watched(Network):
        def client(self, context):
            client = super().client(context)
            client.train_loop = lambda config, loop=client.train_loop: watched(loop, config)
            return client

    def watched(loop, config):
        with Watch():
            return loop(config)

    problem = Watched(steps=1, sites=2)
    run = train("numpy-client", problem.federation("numpy-client"), problem.initial(), 1)
    assert run.total("accepted") == 2


def test_a_parameter_has_one_sum_however_many_sets_it_is_stepped_in():
    parameters = [torch.zeros(3, requires_grad=True) for _ in range(5)]
    names = {each: str(index) for index, each in enumerate(parameters)}
    model = {name: np.zeros(3, np.float32) for name in names.values()}
    correction = Correction(model=model, global_control={}, control={}, enabled=True, guard=False)
    corrector, allocated = Corrector(correction, names.get), set()
    for count in range(1, 6):  # gradual unfreezing
        for parameter in parameters[:count]:
            parameter.grad = torch.full((3,), float(count))
        with Calls() as calls:
            corrector.step(optimizer := Idle(parameters[:count], {}), None)
        corrector.after_step(optimizer, is_foreign=False)
        (sums,) = (args[0] for name, args, _ in calls.seen if name == "_foreach_add_")
        allocated |= {each.data_ptr() for each in sums}
    means = corrector.result({each: each.name for each in corrector.tracked}).mean_gradient
    assert len(allocated) == 5 and [each[0] for each in means.values()] == [3, 3.5, 4, 4.5, 5]


def runs_on_mps():
    """The operators that torch's own list gives a kernel for MPS, or builds from others."""
    listing = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = listing.read_text().split("\n- func: ")[1:]
    usable = (
        e
        for e in entries
        if re.search("MPS|Composite", e) or not re.search("dispatch:|structured_delegate", e)
    )
    return {re.match(r"\w+", entry)[0] for entry in usable}


def corrected_by_hand(gradients, guard=True):
    """Two steps of `correct_gradients` on torch's tensors, and the calls that they make."""
    model = {name: np.ones(shape, np.float32) for name, shape in SHAPES.items()}
    correction = Correction(
        model=model, global_control={}, control=model, enabled=True, guard=guard
    )
    corrector = GradientCorrector(correction, lambda _: OnDevice())
    with Calls() as calls:
        corrector(gradients[0])
        return corrector(gradients[-1]), calls.seen


def on(*places):
    """A gradient for each shape, on a (device, dtype), or None."""
    pairs = zip(SHAPES.values(), places, strict=True)
    return [at and torch.ones(shape, device=at[0], dtype=at[1]) for shape, at in pairs]


META, CPU, NARROW = ("meta", torch.float32), ("cpu", torch.float32), ("cpu", torch.bfloat16)


def test_every_operator_of_a_step_runs_on_mps():
    calls = calls_of_a_step(["meta"] * 3, torch.float16, torch.channels_last, True, True)
    calls += corrected_by_hand([on(META, META, None)])[1]
    usable = runs_on_mps()
    assert "take" not in usable and "dot" in usable
    missing = {name for name, _, _ in calls if not {name, name.removesuffix("_")} & usable}
    assert all("record_function" in name for name in missing)  # the profiler's
    assert "vdot" not in {name for name, _, _ in calls}  # none before torch 2.5


def test_correct_gradients_keeps_each_leafs_device_and_dtype():
    places = [META, CPU, NARROW]
    found, _ = corrected_by_hand([on(*places), on(META, CPU, None)], guard=False)
    assert [(each.device.type, each.dtype) for each in found] == places
    with pytest.raises(ScaffoldError, match="do not tell its device"):
        corrected_by_hand([on(META, CPU, None)], guard=False)


def test_the_guard_adds_its_products_on_one_device():
    pairs = [(each, each) for each in on(META, CPU, CPU)]
    with Calls() as calls:
        OnDevice().guard_factor(pairs, 1.0)
    sums = [tree_leaves(args) for name, args, _ in calls.seen if name == "add"]
    assert len(sums) == 3 and all(getattr(each, "is_meta", True) for each in tree_leaves(sums))


def test_no_product_is_longer_than_cuda_accepts():
    long = torch.empty(2**31 + 5, device="meta")
    with Calls() as calls:
        dot(long, long)
    lengths = [len(args[0]) for name, args, _ in calls.seen if name == "dot"]
    assert sum(lengths) == len(long) and max(lengths) < 2**31
