"""Apps in the shape of six of Flower's own, each converted by the two lines alone."""

import copy

import lightning
import numpy as np
import opacus
import peft
import pytest
import torch
import transformers
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from numpy.testing import assert_allclose
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, TensorDataset

from flwr_scaffold.clientapp import ScaffoldMod, correct_drift
from flwr_scaffold.serverapp import Scaffold

from .federation import Federation, site_of, warnings_in

pytestmark = pytest.mark.filterwarnings("ignore")


def loader(site):
    inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(site)) + site
    return DataLoader(TensorDataset(inputs, torch.full((8,), site)), 4)


def tokens(site):
    return torch.randint(
        5 * site, 5 * site + 5, (4, 6), generator=torch.Generator().manual_seed(site)
    )


class Plain:
    """The parts of an app that differ: its model, what of it travels, and its training."""

    def model(self):
        return nn.Sequential(
            nn.Linear(4, 5), nn.LayerNorm(5), nn.Linear(5, 5), nn.LayerNorm(5), nn.Linear(5, 3)
        )

    def load(self, model, state, context):
        model.load_state_dict(state)

    def state(self, model):
        return model.state_dict()

    def train(self, model, site, context):
        self.loop(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), loader(site))

    def loop(self, model, optimizer, batches):
        for inputs, labels in batches:
            optimizer.zero_grad()
            cross_entropy(model(inputs), labels).backward()
            optimizer.step()

    def strategy(self, base):
        return base


class PersonalHead(Plain):
    def load(self, model, state, context):
        model.load_state_dict(state)
        if "head" in context.state:
            model[-1].load_state_dict(context.state["head"].to_torch_state_dict())

    def train(self, model, site, context):
        super().train(model, site, context)
        context.state["head"] = ArrayRecord(model[-1].state_dict())

    def strategy(self, base):
        class Custom(base):
            def configure_train(self, server_round, arrays, config, grid):
                config["lr"] = 0.1 / server_round
                return super().configure_train(server_round, arrays, config, grid)

        return Custom


class Lightning(Plain):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = Plain().model()

        def training_step(self, batch):
            return cross_entropy(self.layers(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    model = Module

    def train(self, model, site, context):
        quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
        lightning.Trainer(max_epochs=1, accelerator="cpu", **dict.fromkeys(quiet, False)).fit(
            model, loader(site)
        )


class Opacus(Plain):
    def train(self, model, site, context):
        private = opacus.PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.1),
            data_loader=loader(site),
            noise_multiplier=0.5,
            max_grad_norm=1.0,
        )
        self.loop(*private)


class HuggingFace(Plain):
    def model(self):
        sizes = {"vocab_size": 15, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 6}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))

    def train(self, model, site, context):
        optimizer = torch.optim.AdamW(model.parameters(), 0.02)
        for batch in tokens(site).split(2):
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()


class TrainerWithLora(HuggingFace):
    def model(self):
        return peft.get_peft_model(super().model(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))

    def load(self, model, state, context):
        peft.set_peft_model_state_dict(model, state)

    def state(self, model):
        return peft.get_peft_model_state_dict(model)

    def train(self, model, site, context):
        arguments = transformers.TrainingArguments(
            self.folder,
            max_steps=3,
            learning_rate=0.05,
            per_device_train_batch_size=2,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        data = [{"input_ids": row, "labels": row} for row in tokens(site)]
        transformers.Trainer(model, arguments, train_dataset=data).train()


class ByHand:
    """SCAFFOLD under Flower's FedAvg, as a mod that knows each parameter by its place."""

    def __init__(self, personal):
        self.personal = personal  # how many of the last parameters are the site's own
        self.controls = {1: {}, 2: {}}  # by round and site

    def __call__(self, message, context, call_next):
        site, number = site_of(context), message.content["config"]["server-round"]
        draws, old = [], self.controls[1]

        def correct(optimizer):
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            parameters = [each for each in parameters if each.grad is not None]
            draws.append([each.grad.clone() for each in parameters])
            shared = len(parameters) - self.personal
            for index, parameter in enumerate(parameters[:shared] if number == 2 else []):
                parameter.grad += sum(each[index] for each in old.values()) / 3 - old[site][index]

        def before_step(optimizer, args, kwargs):
            if not (closure := kwargs.get("closure")):
                return correct(optimizer)
            return args, kwargs | {"closure": lambda: (closure(), correct(optimizer))[0]}

        with register_optimizer_step_pre_hook(before_step):
            reply = call_next(message, context)
        self.controls[number][site] = [sum(each) / len(each) for each in zip(*draws, strict=True)]
        return reply


def two_rounds(parts, strategy, app, **options):
    torch.manual_seed(0)
    original, models = parts.model(), []

    @app.train()
    def handle(message, context):
        site, model = site_of(context), copy.deepcopy(original)
        parts.load(model, message.content["arrays"].to_torch_state_dict(), context)
        torch.manual_seed(site)
        parts.train(model, site, context)
        content = {
            "arrays": ArrayRecord(parts.state(model)),
            "metrics": MetricRecord({"num-examples": 8}),
        }
        return Message(RecordDict(content), reply_to=message)

    def keep(_, arrays):
        models.append(np.concatenate([array.ravel() for array in arrays.to_numpy_ndarrays()]))

    initial = ArrayRecord(parts.state(original))
    result = parts.strategy(strategy)(fraction_evaluate=0.0, **options).start(
        Federation(app, 3), initial, 2, evaluate_fn=keep
    )
    return models, result.train_metrics_clientapp[2]


@pytest.mark.parametrize(
    "kind", [Plain, PersonalHead, Lightning, Opacus, HuggingFace, TrainerWithLora]
)
def test_round_one_is_fedavgs_and_round_two_is_scaffolds(kind, tmp_path, caplog):
    parts = kind()
    parts.folder = tmp_path
    personal = 2 * (kind is PersonalHead)
    fedavg, _ = two_rounds(parts, FedAvg, ClientApp())
    by_hand, _ = two_rounds(parts, FedAvg, ClientApp(mods=[ByHand(personal)]))
    ours, metrics = two_rounds(parts, Scaffold, ClientApp(mods=[ScaffoldMod()]), guard=False)
    assert_allclose(ours[1], fedavg[1], rtol=0, atol=1e-6)
    gap = np.linalg.norm(by_hand[2] - fedavg[2])
    assert np.linalg.norm(ours[2] - by_hand[2]) < 0.01 * gap and gap > 1e-3
    assert metrics["scaffold/accepted"] == 3 and len(warnings_in(caplog)) == bool(personal)


def test_correct_drift_takes_pefts_keys():
    parts, app = TrainerWithLora(), ClientApp()
    model = parts.model()

    @app.train()
    def handle(message, context):
        optimizer, batch = torch.optim.SGD(model.parameters(), 0.1), tokens(site_of(context))
        with correct_drift(message, context, model, optimizer) as local:
            model(batch, labels=batch).loss.backward()
            optimizer.step()
        return local.reply(4)

    strategy, initial = Scaffold(fraction_evaluate=0.0), ArrayRecord(parts.state(model))
    strategy.start(Federation(app, 2), initial, 1)
    assert strategy.control.keys() == initial.keys()
