"""The server's time and memory for a large model, and its time for many sites."""

import argparse
import gc
import operator
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.serverapp.strategy import FedAvg
from threadpoolctl import threadpool_limits

from flwr_scaffold._server.rounds.spectral import even_out
from flwr_scaffold.clientapp import ScaffoldMod, correct_gradients
from flwr_scaffold.serverapp import Scaffold
from flwr_scaffold.testing import InProcessGrid

from . import large
from .sites import quiet


def aggregation(scratch: Path, rounds: int = 5) -> None:
    task = large.task(10)
    app = task.app(ScaffoldMod(anchors="off"))  # whose state fits Context.state, sparing the disk
    plain = {"server_optimizer": "sgd"}
    runs = {
        "FedAvg": (FedAvg(), InProcessGrid(task.app(), 10)),
        "the plain step": (Scaffold(**plain), InProcessGrid(app, 10)),
        "with a state_dir": (Scaffold(**plain, state_dir=scratch / "run"), InProcessGrid(app, 10)),
        "with outlier_limit": (Scaffold(**plain, outlier_limit=5), InProcessGrid(app, 10)),
        "the spectral step": (Scaffold(), InProcessGrid(app, 10)),
    }
    models: dict[str, Any] = dict.fromkeys(runs, ArrayRecord(task.model.state_dict()))
    times: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(1, rounds + 1):
        for name, (strategy, grid) in runs.items():
            messages = strategy.configure_train(number, models[name], ConfigRecord(), grid)
            replies = [grid.app(message, node(grid, message)) for message in messages]
            start = time.perf_counter()
            models[name], metrics = strategy.aggregate_train(number, replies)
            times[name] += [time.perf_counter() - start] * (number > 1)  # round 1 has no ledger yet
            assert metrics.get("scaffold/accepted", 10) == 10
            del replies
    for name, seconds in times.items():
        ratio = statistics.median(map(operator.truediv, seconds, times["FedAvg"]))
        print(f"Aggregating, {name}: {statistics.median(seconds):.2f} s, {ratio:.2f}× FedAvg's")


def spectral(scratch: Path) -> None:
    """The spectral step alone, on one core, for random updates of two models' shapes."""
    block = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
    models = {"ResNet-18": large.SHAPES, "GPT-2": [(50257, 768), (1024, 768), *block * 12]}
    for name, shapes in models.items():
        random = np.random.default_rng(0)
        updates = [random.standard_normal(shape, np.float32) for shape in shapes]
        with threadpool_limits(1):
            start = time.process_time()
            for update in updates:
                even_out(update, 1.0)
            seconds = time.process_time() - start
        largest = max(updates, key=np.size)
        tracemalloc.start()
        even_out(largest, 1.0)
        copies = tracemalloc.get_traced_memory()[1] / largest.nbytes
        tracemalloc.stop()
        millions = sum(update.size for update in updates) / 1e6
        print(f"{name}, {millions:.0f} M: {seconds:.2f} s, {copies:.2f} times its largest array")


def node(grid: InProcessGrid, message: Message) -> Context:
    return grid.context(grid.get_node_ids().index(message.metadata.dst_node_id))


class Metered(InProcessGrid):
    """Counts what the server alone takes: a site runs when its reply is pulled, off the meter."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.peak, self.seconds_elsewhere = 0, 0.0
        self._waiting: dict[str, Any] = {}  # serialised, as in the SuperLink

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        named = {str(sent.metadata.dst_node_id): message_to_proto(sent) for sent in messages}
        self._waiting |= named
        return list(named)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        self.peak, start = max(self.peak, tracemalloc.get_traced_memory()[1]), time.perf_counter()
        messages = [message_from_proto(self._waiting.pop(key)) for key in message_ids]
        replies = super().pull_messages(super().push_messages(messages))
        del messages
        for reply in replies:
            reply.metadata.__dict__["_reply_to_message_id"] = str(reply.metadata.src_node_id)
        if tracemalloc.is_tracing():
            gc.collect()
            tracemalloc.reset_peak()
        self.seconds_elsewhere += time.perf_counter() - start
        return replies


def memory(scratch: Path) -> None:
    for sites, limit in (2, None), (4, None), (4, 5):
        task = large.task(sites, momentum=0.9)
        grid = Metered(task.app(ScaffoldMod(anchors="off", state_dir=scratch)), sites)
        arrays = ArrayRecord(task.model.state_dict())
        task.optimizer(task.model.parameters())  # torch imports much for its first one
        tracemalloc.start()
        Scaffold(fraction_evaluate=0.0, outlier_limit=limit).start(grid, arrays, 2)
        peak = max(grid.peak, tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        print(f"Peak memory, {sites} sites, {limit=}: {peak / large.BYTES:.1f} model copies")


def handle(message: Message, context: Context) -> Message:
    (x,) = message.content.array_records["arrays"].to_numpy_ndarrays()
    x = x - 0.1 * correct_gradients([x - context.node_config["partition-id"]])[0]
    content = {"arrays": ArrayRecord([x]), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)


def secure_memory(scratch: Path, size: int = 2_000_000) -> None:
    """The peaks of the first round, whose sum is the widest, and of the second."""
    mod, at_sites = ScaffoldMod(secure_aggregation=True, state_dir=scratch), [0]

    def site(message: Message, context: Context) -> Message:
        before = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        reply = mod(message, context, handle)
        at_sites.append(tracemalloc.get_traced_memory()[1] - before)
        return reply

    def show(number: int, _: ArrayRecord) -> None:
        if not number:
            return
        server = max(grid.peak, tracemalloc.get_traced_memory()[1]) / size
        figures = f"{max(at_sites) / size:.0f} at a site, {server:.0f} at the server"
        print(f"Secure, {sites} sites, round {number}: bytes a parameter, {figures}")
        grid.peak, at_sites[:] = 0, [0]
        tracemalloc.reset_peak()

    small = ArrayRecord([np.ones(1, np.float32)])  # its run imports all that the others need
    Scaffold(secure_aggregation=True).start(InProcessGrid(site, 3), small, 1)
    for sites in 3, 6:
        grid, arrays = Metered(site, sites), ArrayRecord([np.ones(size, np.float32)])
        tracemalloc.start()
        Scaffold(secure_aggregation=True).start(grid, arrays, 2, evaluate_fn=show)
        tracemalloc.stop()


def growth(scratch: Path) -> None:
    mod, seconds = ScaffoldMod(), {}
    for sites in 500, 10_000:
        grid, start = Metered(lambda *given: mod(*given, handle), sites), time.perf_counter()
        Scaffold(fraction_evaluate=0.0).start(grid, ArrayRecord([np.zeros(10)]), 2)
        seconds[sites] = time.perf_counter() - start - grid.seconds_elsewhere
    ratio = seconds[10_000] / seconds[500]
    print(f"10,000 sites take {seconds[10_000]:.1f} s, {ratio:.1f}× what 500 do")


def quorum_growth(scratch: Path) -> None:
    """Replies come one by one, on the simulated clock. The sites' own time is left out."""
    mod, seconds = ScaffoldMod(), {}

    class Timed(InProcessGrid):
        seconds_elsewhere = 0.0

        def push_messages(self, messages: Iterable[Message]) -> list[str]:
            start = time.process_time()
            ids = super().push_messages(messages)
            self.seconds_elsewhere += time.process_time() - start
            return ids

    for sites in 500, 2000:
        speeds = np.random.default_rng(0).uniform(1, 2, sites).tolist()
        grid = Timed(lambda *given: mod(*given, handle), sites, seconds=speeds)
        start = time.process_time()
        Scaffold(fraction_evaluate=0.0, quorum=0.8).start(grid, ArrayRecord([np.zeros(10)]), 4)
        seconds[sites] = time.process_time() - start - grid.seconds_elsewhere
    ratio = seconds[2000] / seconds[500]
    print(f"With a quorum, 2,000 sites take {seconds[2000]:.1f} s, {ratio:.1f}× what 500 do")


def quorum_disk(scratch: Path) -> None:
    def train_the_first(message: Message, context: Context) -> Message:
        x, frozen = message.content.array_records["arrays"].to_numpy_ndarrays()
        x = x - 0.1 * correct_gradients([x - context.node_config["partition-id"], None])[0]
        content = {"arrays": ArrayRecord([x, frozen]), "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(content), reply_to=message)

    mod, process = ScaffoldMod(), psutil.Process()
    grid = InProcessGrid(lambda *given: mod(*given, train_the_first), 4, seconds={3: 3})
    arrays, before = ArrayRecord([np.zeros(1000), np.ones(2_000_000)]), process.io_counters()
    Scaffold(fraction_evaluate=0.0, quorum=0.75).start(grid, arrays, 20)
    written = process.io_counters().write_chars - before.write_chars
    print(f"With a quorum, 8 kB trained and 16 MB frozen write {written / 1e6:.1f} MB in 20 rounds")


def main() -> None:
    everything = aggregation, spectral, memory, secure_memory, growth, quorum_growth, quorum_disk
    parts = {part.__name__: part for part in everything}
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    quiet()
    for name in arguments.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
