"""A site's time around its training loop, its peak memory and its traffic, beside FedAvg's."""

import ctypes
import gc
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from flwr_scaffold.clientapp import ScaffoldMod
from flwr_scaffold.serverapp import Scaffold
from flwr_scaffold.testing import InProcessGrid

from . import large
from .sites import quiet

ROUNDS = 7  # the first two have no correction yet, or no guard
ALONE: dict[str, Any] = {"min_train_nodes": 1, "min_available_nodes": 1, "fraction_evaluate": 0.0}


def resident(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def size(message: Message) -> int:
    return sum(record.count_bytes() for record in message.content.values())


def measure(mods: list[Any], strategy: FedAvg, momentum: float) -> list[float]:
    """The medians of seconds, bytes held, and bytes down and up."""
    own, rounds = [], []

    def meter(message: Message, context: Context, call_next: Any) -> Message:
        gc.collect()
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # a real site starts a new process each time
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
        before, start = resident("VmRSS") - size(message), time.perf_counter()
        reply = call_next(message, context)
        seconds = time.perf_counter() - start - sum(own)
        rounds.append((seconds, resident("VmHWM") - before, size(message) + size(reply)))
        own.clear()
        return reply

    app = ClientApp(mods=[meter, *mods])

    @app.train()
    def train(message: Message, context: Context) -> Message:
        start, model = time.perf_counter(), large.model()
        own.append(time.perf_counter() - start)
        model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
        start = time.perf_counter()
        large.loss(model, int(context.node_config["partition-id"])).backward()
        own.append(time.perf_counter() - start)
        torch.optim.SGD(model.parameters(), 0.02, momentum).step()
        content = {
            "arrays": ArrayRecord(model.state_dict()),
            "n": MetricRecord({"num-examples": 1}),
        }
        return Message(RecordDict(content), reply_to=message)

    strategy.start(InProcessGrid(app, 2), ArrayRecord(large.model().state_dict()), ROUNDS)
    return [statistics.median(column) for column in zip(*rounds[-2 * (ROUNDS - 2) :], strict=True)]


def main() -> None:
    quiet()
    variants: dict[float, list[tuple[Any, Any]]] = {
        0.0: [("summary", None), ("off", None)],
        0.9: [("summary", None), ("summary", 8), ("summary", 4)],
    }
    for momentum, options in variants.items():
        plain_seconds, plain_held, plain_sent = measure([], FedAvg(**ALONE), momentum)
        copies = plain_held / large.BYTES
        print(f"FedAvg, momentum {momentum}: {plain_seconds:.3f} s, {copies:.1f} copies")
        for anchors, bits in options:
            with tempfile.TemporaryDirectory() as folder:
                mod = ScaffoldMod(anchors=anchors, state_dir=folder)
                # The server's step is not measured here, so it takes the quickest.
                strategy = Scaffold(bits=bits, server_learning_rate=1.0, **ALONE)
                seconds, held, sent = measure([mod], strategy, momentum)
            print(
                f"  anchors={anchors}, bits={bits}: {seconds:.3f} s, "
                f"{seconds / plain_seconds:.1f}× the time, "
                f"{(held - plain_held) / large.BYTES:.1f} more copies, "
                f"{sent / plain_sent:.2f}× the traffic",
                flush=True,
            )


if __name__ == "__main__":
    main()
