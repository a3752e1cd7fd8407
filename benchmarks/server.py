"""The server's time and memory, for a model with ResNet-18's 11 million parameters."""

import gc
import logging
import operator
import statistics
import tempfile
import time
import tracemalloc
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from flwr.app import ArrayRecord, ConfigRecord
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as Proto
from flwr.serverapp.strategy import FedAvg
from torch import nn

from flwr_scaffold.serverapp import Scaffold
from tests.fedavg import fedavg_app
from tests.federation import Federation, site_of
from tests.problems import Slope


class Shapes(nn.Module):
    """ResNet-18's convolutions and scales, with a loss that costs next to nothing."""

    def __init__(self):
        super().__init__()
        widths = [64] * 5 + [128] * 4 + [256] * 4 + [512] * 4
        shapes = [(after, before, 3, 3) for before, after in pairwise(widths)]
        shapes += [(width,) for width in widths * 2] + [(512, 256), (256, 128), (10, 512)]
        self.arrays = nn.ParameterList(torch.zeros(shape) for shape in shapes)

    def forward(self, inputs):
        return sum(((each - inputs[0, 0]) ** 2).sum() for each in self.arrays)


@dataclass(kw_only=True)
class Large(Slope):
    steps: int = 1
    dtype: torch.dtype = torch.float32
    model = staticmethod(Shapes)
    loss = staticmethod(lambda outputs, _: outputs)


def aggregation(scratch, rounds=5):
    problem, arrays = Large(sites=10), ArrayRecord(Shapes().state_dict())
    ours = {"anchors": "off"}  # so that the sites' state fits Context.state, and spares the disk
    runs = {
        "FedAvg": (FedAvg(), Federation(fedavg_app(problem), 10)),
        "default": (Scaffold(), problem.federation("message", **ours)),
        "state_dir": (Scaffold(state_dir=scratch / "state"), problem.federation("message", **ours)),
    }
    models, times = dict.fromkeys(runs, arrays), {name: [] for name in runs}
    for number in range(1, rounds + 1):
        for name, (strategy, grid) in runs.items():
            messages = strategy.configure_train(number, models[name], ConfigRecord(), grid)
            replies = [
                grid.app(each, grid.contexts[each.metadata.dst_node_id]) for each in messages
            ]
            start = time.perf_counter()
            models[name], _ = strategy.aggregate_train(number, replies)
            times[name].append(time.perf_counter() - start)
            del replies
    print(f"Aggregating 10 replies of {arrays.count_bytes() / 4e6:.1f} M parameters")
    for name, seconds in times.items():
        ratio = statistics.median(map(operator.truediv, seconds, times["FedAvg"]))
        print(f"  {name:10}{statistics.median(seconds):.2f} s, {ratio:.2f}× FedAvg's", flush=True)


class Remote(Federation):
    """Keeps messages on disk, as a SuperLink keeps them elsewhere, and meters the server alone."""

    peak = 0

    @contextmanager
    def elsewhere(self):
        self.peak = max(self.peak, tracemalloc.get_traced_memory()[1])
        yield
        gc.collect()
        tracemalloc.reset_peak()

    def push_messages(self, messages):
        with self.elsewhere():
            ids = list(super().push_messages(messages))
            for each in ids:
                data = message_to_proto(self._inbox.pop(each)).SerializeToString()
                (self.folder / each).write_bytes(data)
                del data
        return ids

    def pull_messages(self, message_ids):
        with self.elsewhere():
            return [reply for each in message_ids for reply in self._answer(self.folder / each)]

    def _answer(self, path):
        message = message_from_proto(Proto.FromString(path.read_bytes()))
        path.unlink()
        context = self.contexts[message.metadata.dst_node_id]
        return self.deliver(site_of(context), message, context)

    def handle(self, message, context):
        return self.app(message, context)


def memory(scratch, sites, sgd):
    problem, arrays = Large(sites=sites, sgd=sgd), ArrayRecord(Shapes().state_dict())
    grid = Remote(problem.app("message", anchors="off", state_dir=scratch / "sites"), sites)
    grid.folder = scratch
    grid.lose(lambda site, number: (site, number) == (0, 1))  # so that round 2 has a repair
    tracemalloc.start()
    Scaffold(fraction_evaluate=0.0).start(grid, arrays, 2, timeout=0)
    with grid.elsewhere():
        tracemalloc.stop()
    copies = grid.peak / arrays.count_bytes()
    print(f"Peak memory, {sites} sites, SGD {sgd or ''}: {copies:.1f} model copies", flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        aggregation(Path(folder))
        for case in (2, {}), (4, {}), (2, {"momentum": 0.9}):
            memory(Path(folder), *case)
