"""The time of a corrected step over that of a plain one, interleaved in one process."""

import contextlib
import copy
import logging
import statistics
import time

import torch
from nvflare.app_opt.pt.scaffold import PTScaffoldHelper
from torch import nn

from flwr_scaffold.clientapp import correct_drift
from tests.federation import train

from .images import Images
from .neural import dense

RATE, BLOCKS, BLOCK_SECONDS = 1e-3, 60, 0.03
VARIANTS = {"default": {}, 'anchors="off"': {"anchors": "off"}, "guard=True": {"guard": True}}


def cnn():
    widths, layers = [1, 32, 32, 64, 64, 128, 128], []
    for index in range(6):
        layers += [nn.Conv2d(*widths[index : index + 2], 3, padding=1)]
        layers += [nn.BatchNorm2d(widths[index + 1]), nn.ReLU()] + [nn.MaxPool2d(2)] * (index % 2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def mlp():
    return nn.Sequential(nn.Flatten(), *dense(784, 256, 128, 10))


def real_instruction(network, batch, guard):
    """A training message from our strategy, and the context of the site that it is for."""
    halves = list(torch.arange(len(batch[0])).chunk(2))
    setup = {"training": batch, "test": batch, "shares": halves, "batch_size": 16, "steps": 1}
    problem, seen = Images(network=network, rate=RATE, **setup), []
    federation = problem.federation("message")

    def deliver(site, message, context):
        seen.append((message, copy.deepcopy(context)))
        return [federation.handle(message, context)]

    federation.deliver = deliver
    train("message", federation, problem.initial(), 1, guard=guard)
    return seen[-1]


def compare(network):
    batch = torch.rand(32, 1, 28, 28), torch.randint(10, (32,))

    def stepper(attach):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), RATE)
        after_step = attach(model, optimizer)

        def step():
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
            optimizer.step()
            after_step()

        return step

    def nvflare(model, _):
        helper = PTScaffoldHelper()
        helper.init(model)
        controls = helper.get_params()
        return lambda: helper.model_update(model, RATE, *controls)

    def ours(guard=False, **options):
        def attach(model, optimizer):
            instruction = real_instruction(network, batch, guard)
            blocks.enter_context(correct_drift(*instruction, model, optimizer, **options))
            return lambda: None

        return attach

    with contextlib.ExitStack() as blocks:
        steps = {"plain": stepper(lambda *_: lambda: None), "NVFlare": stepper(nvflare)}
        steps |= {name: stepper(ours(**options)) for name, options in VARIANTS.items()}
        repeats = max(1, int(BLOCK_SECONDS / min(timed(steps["plain"], 1) for _ in range(5))))
        times = [
            {name: timed(step, repeats) for name, step in steps.items()} for _ in range(BLOCKS)
        ]
    plain = statistics.median(each["plain"] for each in times)
    print(f"{network.__name__}: a plain step takes {plain * 1e3:.2f} ms")
    for name in list(steps)[1:]:
        low, middle, high = statistics.quantiles(each[name] / each["plain"] for each in times)
        print(f"  {name:15}{middle:.3f}× (quartiles {low:.3f} to {high:.3f})", flush=True)


def timed(step, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    return (time.perf_counter() - start) / repeats


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    compare(mlp)
    compare(cnn)
