"""The in-process Grid with a record of its traffic, and one way to run either API on it."""

import json
from dataclasses import dataclass, field

from flwr.app import Array, ArrayRecord, MetricRecord
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerConfig
from flwr.server.compat import start_grid

from flwr_scaffold import ScaffoldStrategy
from flwr_scaffold.serverapp import Scaffold
from flwr_scaffold.testing import InProcessGrid

STRATEGIES = {"numpy-client": ScaffoldStrategy, "message": Scaffold}
APIS = list(STRATEGIES)


def header(message):
    """SCAFFOLD's header in an instruction or a reply of either API, or {}."""
    for record in message.content.config_records.values() if message.has_content() else []:
        if text := record.get("header", record.get("scaffold")):
            return json.loads(text)
    return {}


def edit_header(content, edit):
    for record in content.config_records.values():
        for key in {"header", "scaffold"} & set(record):
            record[key] = edit(record[key])


class Federation(InProcessGrid):
    """Keeps a record of the instructions. Replace `respond` to put faults in the replies' way."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.sent = []  # (site, message type, header) of each instruction
        self.models = {}  # by round: what the sites were given to train

    def deliver(self, site, message, context):
        self.sent.append((site, message.metadata.message_type, asked := header(message)))
        if asked.get("task") == "train" and asked["round"] not in self.models:
            arrays = next(iter(message.content.array_records.values())).to_numpy_ndarrays()
            self.models[asked["round"]] = dict(zip(asked["names"]["model"], arrays, strict=False))
        return self.respond(site, message, context)

    def respond(self, site, message, context):
        return self.handle(message, context)

    def handle(self, message, context):
        return super().deliver(site_of(context), message, context)

    def asked(self, site, task):
        """The rounds in which a site was asked to enrol, or to train."""
        return [
            each["round"] for who, _, each in self.sent if (who, each.get("task")) == (site, task)
        ]

    def trained(self, number):
        """The sites that were asked to train in a round."""
        asked = [(site, each.get("task"), each.get("round")) for site, _, each in self.sent]
        return sorted(site for site, *task in asked if task == ["train", number])

    def lose(self, lost):
        """Drop the replies to training for which `lost(site, round)` holds. The sites do train."""

        def respond(site, message, context):
            reply, asked = self.handle(message, context), header(message)
            return None if asked.get("task") == "train" and lost(site, asked["round"]) else reply

        self.respond = respond


def warnings_in(caplog):
    """What the package has logged as a warning."""
    records = [each for each in caplog.records if each.name == "flwr.scaffold"]
    return [each.getMessage() for each in records if each.levelname == "WARNING"]


def arrays_in(model):
    """A model of either API, as nested lists."""
    is_record = isinstance(model, ArrayRecord)
    arrays = model.to_numpy_ndarrays() if is_record else parameters_to_ndarrays(model)
    return [array.tolist() for array in arrays]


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
        kind, self.timeout = options.pop("kind", STRATEGIES[self.api]), options.pop("timeout", 0)
        if self.api == "message":
            minimums = dict.fromkeys(
                ["min_train_nodes", "min_evaluate_nodes", "min_available_nodes"], 1
            )
            self.strategy = kind(
                fraction_train=fraction,
                fraction_evaluate=evaluate,
                **minimums | options,
            )
        else:
            minimums = dict.fromkeys(
                ["min_fit_clients", "min_evaluate_clients", "min_available_clients"], 1
            )
            self.strategy = kind(
                initial_parameters=ndarrays_to_parameters(list(self.initial.values())),
                fraction_fit=fraction,
                fraction_evaluate=evaluate,
                evaluate_fn=lambda number, arrays, _: self._observe(number, arrays),
                **minimums | {"on_fit_config_fn": lambda k: {"server-round": k}} | options,
            )

    def run(self, federation, rounds, after_round=None):
        self._after_round = after_round
        if self.api == "message":

            def evaluate(number, record):
                seen = self._observe(number, record.to_numpy_ndarrays())
                return MetricRecord({"loss": seen[0], **seen[1]}) if seen else None

            arrays = ArrayRecord({name: Array(array) for name, array in self.initial.items()})
            self.result = self.strategy.start(
                federation, arrays, rounds, self.timeout, evaluate_fn=evaluate
            )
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


class Deployed:
    """A federation behind a grid that the strategy cannot tell from a deployment's."""

    def __init__(self, federation):
        self._federation = federation

    def __getattr__(self, name):
        return getattr(self._federation, name)
