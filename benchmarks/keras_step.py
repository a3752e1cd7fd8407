"""The steps that `step --models keras` compares. KERAS_BACKEND picks the back end."""

import statistics
import time

import keras
import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from keras import layers

from flwr_scaffold.clientapp import ScaffoldMod
from flwr_scaffold.keras import corrected
from flwr_scaffold.serverapp import Scaffold
from flwr_scaffold.testing import InProcessGrid

STEPS, BATCH = 10, 32


def cnn(optimizer: keras.optimizers.Optimizer) -> keras.Model:
    """The network of Flower's TensorFlow quickstart."""
    stack = [keras.Input((32, 32, 3))]
    for filters in 32, 64:
        stack += [layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D()]
    model = keras.Sequential([*stack, layers.Flatten(), layers.Dropout(0.5), layers.Dense(10)])
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


class Timer(keras.callbacks.Callback):
    """The time from the end of `fit`'s first step to the end of its last."""

    def on_train_begin(self, logs: object = None) -> None:
        self.ends: list[float] = []

    def on_train_batch_end(self, batch: int, logs: dict | None = None) -> None:
        float((logs or {})["loss"])  # JAX would run ahead
        self.ends.append(time.perf_counter())


def ratios(blocks: int) -> tuple[float, list[float]]:
    """A plain step's seconds, and a guarded step's over that for each block, in a second round."""
    plain, scaffolded = cnn(keras.optimizers.SGD(1e-3)), cnn(corrected(keras.optimizers.SGD(1e-3)))
    random, times = np.random.default_rng(0), []
    images = random.random((STEPS * BATCH, 32, 32, 3), np.float32)

    def timed(model: keras.Model, label: int) -> float:
        model.fit(
            images, np.full(len(images), label), BATCH, verbose=0, callbacks=[timer := Timer()]
        )
        return (timer.ends[-1] - timer.ends[0]) / (STEPS - 1)

    app = ClientApp(mods=[ScaffoldMod()])

    @app.train()
    def train(message: Message, context: Context) -> Message:
        site = int(context.node_config["partition-id"])
        scaffolded.set_weights(message.content.array_records["arrays"].to_numpy_ndarrays())
        repeats = blocks if (site, message.content["config"]["server-round"]) == (0, 2) else 1
        times.append([(timed(plain, site), timed(scaffolded, site)) for _ in range(repeats)])
        metrics = MetricRecord({"num-examples": 1})
        content = RecordDict({"arrays": ArrayRecord(scaffolded.get_weights()), "metrics": metrics})
        return Message(content, reply_to=message)

    strategy = Scaffold(fraction_evaluate=0.0, guard=True)
    strategy.start(InProcessGrid(app, 2), ArrayRecord(scaffolded.get_weights()), 2)
    pairs = max(times, key=len)
    return statistics.median(first for first, _ in pairs), [
        second / first for first, second in pairs
    ]
