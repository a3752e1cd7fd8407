"""The time of a corrected step over that of a plain one, interleaved in one process."""

import argparse
import contextlib
import logging
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message
from flwr.clientapp import ClientApp
from torch import nn

from flwr_scaffold.clientapp import correct_drift
from flwr_scaffold.serverapp import Scaffold
from flwr_scaffold.testing import InProcessGrid

from .networks import dense

RATE, BLOCK_SECONDS = 1e-3, 0.03
VARIANTS = {
    "guarded": {"guard": True},
    "guarded, no anchors": {"guard": True, "anchors": "off"},
    "unguarded, no anchors": {"anchors": "off"},
}

Case = tuple[nn.Module, Callable[[], torch.Tensor]]  # a model, and its loss on one fixed batch
Step = Callable[[], None]


def mlp(device: torch.device) -> Case:
    return classifier(nn.Sequential(nn.Flatten(), *dense(784, 256, 128, 10)), device)


def cnn(device: torch.device) -> Case:
    widths, layers = [1, 32, 32, 64, 64, 128, 128], []
    for index in range(6):
        layers += [nn.Conv2d(*widths[index : index + 2], 3, padding=1)]
        layers += [nn.BatchNorm2d(widths[index + 1]), nn.ReLU()] + [nn.MaxPool2d(2)] * (index % 2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
    return classifier(nn.Sequential(*layers, *head), device)


def classifier(model: nn.Module, device: torch.device) -> Case:
    images, labels = torch.rand(32, 1, 28, 28).to(device), torch.randint(10, (32,)).to(device)
    return model.to(device), lambda: nn.functional.cross_entropy(model(images), labels)


def resnet18(device: torch.device) -> Case:
    from transformers import ResNetConfig, ResNetForImageClassification

    shape = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    model = ResNetForImageClassification(ResNetConfig(num_labels=10, **shape)).to(device)
    images, labels = torch.rand(64, 3, 32, 32).to(device), torch.randint(10, (64,)).to(device)
    return model, lambda: model(images, labels=labels).loss


def gpt2(device: torch.device) -> Case:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config()).to(device)
    tokens = torch.randint(model.config.vocab_size, (8, 512)).to(device)
    return model, lambda: model(tokens, labels=tokens).loss


CASES = {case.__name__: case for case in (mlp, cnn, resnet18, gpt2)}


class Trainee:
    def __init__(self, model: nn.Module, loss: Callable[[], torch.Tensor]) -> None:
        self.model, self.loss = model, loss
        self.optimizer = torch.optim.SGD(model.parameters(), RATE)

    def step(self) -> None:
        self.optimizer.zero_grad()
        self.loss().backward()
        self.optimizer.step()


def with_nvflare(trainee: Trainee) -> Step:
    from nvflare.app_opt.pt.scaffold import PTScaffoldHelper

    helper = PTScaffoldHelper()
    helper.init(trainee.model)
    controls = helper.get_params()

    def step() -> None:
        trainee.step()
        helper.model_update(trainee.model, RATE, *controls)

    return step


def with_scaffold(
    trainee: Trainee, stack: contextlib.ExitStack, guard: bool = False, **options: Any
) -> Step:
    """Enrol the trainee with the real strategy, and stay inside its first round."""
    app, parts = ClientApp(), (trainee.model, trainee.optimizer)

    @app.train()
    def enrol(message: Message, context: Context) -> Message:
        with correct_drift(message, context, *parts, **options) as local:
            trainee.optimizer.zero_grad()  # the two sites must differ, or nothing is corrected
            (trainee.loss() * (1 + context.node_config["partition-id"] / 10)).backward()
            trainee.optimizer.step()
        return local.reply(num_examples=1)

    grid, arrays = InProcessGrid(app, 2), ArrayRecord(trainee.model.state_dict())
    message, _ = Scaffold(guard=guard).configure_train(1, arrays, ConfigRecord(), grid)
    stack.enter_context(correct_drift(message, grid.context(0), *parts, **options))
    return trainee.step


def compare(
    case: Callable[[torch.device], Case], device: torch.device, blocks: int, nvflare: bool
) -> None:
    def timed(step: Step, repeats: int) -> float:
        wait = getattr(torch, device.type).synchronize
        wait(device)
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        wait(device)
        return (time.perf_counter() - start) / repeats

    with contextlib.ExitStack() as stack:
        steps = {"plain": Trainee(*case(device)).step}
        if nvflare:
            steps["NVFlare"] = with_nvflare(Trainee(*case(device)))
        for name, options in VARIANTS.items():
            steps[name] = with_scaffold(Trainee(*case(device)), stack, **options)
        repeats = max(1, int(BLOCK_SECONDS / min(timed(steps["plain"], 1) for _ in range(5))))
        times = [
            {name: timed(step, repeats) for name, step in steps.items()} for _ in range(blocks)
        ]
    plain = statistics.median(block["plain"] for block in times)
    print(f"{case.__name__}: a plain step takes {plain * 1e3:.2f} ms")
    for name in list(steps)[1:]:
        show(name, [block[name] / block["plain"] for block in times])


def compare_keras(blocks: int) -> None:
    from .keras_step import ratios

    plain, found = ratios(blocks)
    print(f"keras: a plain step takes {plain * 1e3:.2f} ms")
    show("guarded", found)


def show(name: str, ratios: list[float]) -> None:
    low, middle, high = statistics.quantiles(ratios)
    print(f"  {name:23}{middle:.3f}× (quartiles {low:.3f} to {high:.3f})", flush=True)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--models", nargs="+", choices=[*CASES, "keras"], default=["mlp", "cnn"])
    arguments.add_argument("--device", type=torch.device, default="cpu", help="cpu or cuda")
    arguments.add_argument("--blocks", type=int, default=200)
    arguments.add_argument("--nvflare", action="store_true", help="time its helper too")
    given = arguments.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    for name in given.models:
        if name == "keras":
            compare_keras(given.blocks)
        else:
            compare(CASES[name], given.device, given.blocks, given.nvflare)


if __name__ == "__main__":
    main()
