"""An in-process Grid that serialises real Flower messages, and one way to run either API on it."""

import itertools
import json
import random
import threading
import uuid
from dataclasses import dataclass, field

from flwr.app import Array, ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.common import ndarrays_to_parameters
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.server import ServerConfig
from flwr.server.compat import start_grid
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from flwr_scaffold import ScaffoldStrategy
from flwr_scaffold.serverapp import Scaffold

APIS = ["numpy-client", "message"]
_run_ids = itertools.count(1)


def header(message):
    """SCAFFOLD's header in an instruction or a reply of either API, or {}."""
    for record in message.content.config_records.values() if message.has_content() else []:
        if text := record.get("header", record.get("scaffold")):
            return json.loads(text)
    return {}


def over_the_wire(message):
    proto = message_to_proto(message)
    return message_from_proto(type(proto).FromString(proto.SerializeToString()))


class Federation(Grid):
    """Nodes that run `app`. Replace `deliver` to put faults between them and the server."""

    def __init__(self, app, sites, run_config=None, node_config=None):
        self.app, self.run_config, self.node_config = app, run_config or {}, node_config or {}
        self._run = Run.create_empty(next(_run_ids))
        self.contexts = {}  # by node, for those that are connected
        self.sent = []  # (site, message type, header) of each instruction
        self._inbox = {}
        self._lock = threading.RLock()  # torch's seed is global, so one site runs at a time
        TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = self._run.run_id, 1, 1
        for site in range(sites) if isinstance(sites, int) else sites:
            self.connect(site)

    def connect(self, site, node=None):
        """Start a node with empty state. Ids are random, as Flower's are."""
        node = node or random.SystemRandom().getrandbits(62) + 2
        key = "partition-id" if isinstance(site, int) else "site-id"
        config = {key: site, **self.node_config}
        self.contexts[node] = Context(self._run.run_id, node, config, RecordDict(), self.run_config)
        return node

    def disconnect(self, site):
        return self.contexts.pop(self.context(site).node_id)

    def context(self, site):
        return next(each for each in self.contexts.values() if site_of(each) == site)

    def trained(self, number):
        """The sites that were asked to train in a round."""
        asked = [(site, each.get("task"), each.get("round")) for site, _, each in self.sent]
        return sorted(site for site, *task in asked if task == ["train", number])

    def lose(self, lost):
        """Drop the replies to training for which `lost(site, round)` holds. The sites do train."""

        def deliver(site, message, context):
            reply, asked = self.handle(message, context), header(message)
            return [] if asked.get("task") == "train" and lost(site, asked["round"]) else [reply]

        self.deliver = deliver

    def handle(self, message, context):
        try:
            return self.app(over_the_wire(message), context)
        except Exception as error:
            return Message(Error(2, f"{type(error).__name__}: {error}"), reply_to=message)

    def deliver(self, site, message, context):
        """The replies that the server gets for one message."""
        return [self.handle(message, context)]

    def push_messages(self, messages):
        for message in list(messages):
            message.metadata.__dict__["_message_id"] = uuid.uuid4().hex
            self._inbox[message.metadata.message_id] = message
            yield message.metadata.message_id

    def pull_messages(self, message_ids):
        replies = []
        with self._lock:
            for message in filter(None, [self._inbox.pop(each, None) for each in message_ids]):
                if context := self.contexts.get(message.metadata.dst_node_id):
                    site = site_of(context)
                    self.sent.append((site, message.metadata.message_type, header(message)))
                    replies += map(over_the_wire, self.deliver(site, message, context))
        return replies

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(list(self.push_messages(messages)))

    def get_node_ids(self):
        return list(self.contexts)

    @property
    def run(self):
        return self._run

    def set_run(self, run):
        self._run = run

    def create_message(self, content, message_type, dst_node_id, group_id, ttl=None):
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)


def site_of(context):
    return context.node_config.get("site-id", context.node_config.get("partition-id"))


@dataclass
class Training:
    """A run of either API's strategy, with the model and the metrics after each round."""

    api: str
    initial: dict
    options: dict
    models: dict = field(default_factory=dict)
    metrics: dict = field(default_factory=dict)
    evaluations: dict = field(default_factory=dict)

    def __post_init__(self):
        options = dict(self.options)
        fraction, evaluate = options.pop("fraction", 1.0), options.pop("fraction_evaluate", 0.0)
        if self.api == "message":
            minimums = dict.fromkeys(["min_train_nodes", "min_evaluate_nodes"], 1)
            self.strategy = Scaffold(
                fraction_train=fraction,
                fraction_evaluate=evaluate,
                min_available_nodes=1,
                **minimums | options,
            )
        else:
            minimums = dict.fromkeys(["min_fit_clients", "min_evaluate_clients"], 1)
            self.strategy = ScaffoldStrategy(
                initial_parameters=ndarrays_to_parameters(list(self.initial.values())),
                fraction_fit=fraction,
                fraction_evaluate=evaluate,
                min_available_clients=1,
                evaluate_fn=lambda number, arrays, _: self._observe(number, arrays),
                on_fit_config_fn=lambda number: {"server-round": number},
                **minimums | options,
            )

    def run(self, federation, rounds, after_round=None):
        self._after_round = after_round
        if self.api == "message":

            def evaluate(number, record):
                seen = self._observe(number, record.to_numpy_ndarrays())
                return seen and MetricRecord({"loss": seen[0], **seen[1]})

            arrays = ArrayRecord({name: Array(array) for name, array in self.initial.items()})
            self.result = self.strategy.start(federation, arrays, rounds, 0, evaluate_fn=evaluate)
            self.metrics = self.result.train_metrics_clientapp
            self.evaluations = self.result.evaluate_metrics_clientapp
            return self
        self.result = start_grid(
            grid=federation, strategy=self.strategy, config=ServerConfig(num_rounds=rounds)
        )
        evaluations = {"loss": self.result.losses_distributed, **self.result.metrics_distributed}
        for series, by_round in [
            (self.result.metrics_distributed_fit, self.metrics),
            (evaluations, self.evaluations),
        ]:
            for name, values in series.items():
                for number, value in values:
                    by_round.setdefault(number, {})[name] = value
        return self

    @property
    def final(self):
        return self.models[max(self.models)]

    def total(self, name):
        return sum(each[f"scaffold/{name}"] for each in self.metrics.values())

    def _observe(self, number, arrays):
        self.models[number] = dict(zip(self.initial, arrays, strict=True))
        return self._after_round and self._after_round(self, number)


def after(events):
    """An `after_round` that calls `events[round]` with the run."""

    def after_round(run, number):
        if number in events:
            events[number](run)

    return after_round


def train(api, federation, initial, rounds, after_round=None, **options):
    return Training(api, initial, options).run(federation, rounds, after_round)
