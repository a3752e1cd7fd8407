"""The real Lightning, Hugging Face Trainer, accelerate and Opacus."""

import lightning
import numpy as np
import opacus
import pytest
import torch
import transformers
from accelerate import Accelerator
from flwr.clientapp import ClientApp
from numpy.testing import assert_allclose
from torch.utils.data import DataLoader

from flwr_scaffold import ScaffoldClient, ScaffoldError, read_site_state
from flwr_scaffold.clientapp import correct_drift

from .federation import Federation, header, site_of, train
from .loops import OPTIMIZERS, Plane, check
from .problems import Regression

pytestmark = pytest.mark.filterwarnings("ignore")


class Lit(Plane, lightning.LightningModule):
    def training_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        return self.optimizer


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_lightning(name):
    def loop(model, optimizer, batch):
        model.optimizer = optimizer
        quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
        trainer = lightning.Trainer(
            max_epochs=5,
            accumulate_grad_batches=2,
            accelerator="cpu",
            **dict.fromkeys(quiet, False),
        )
        trainer.fit(model, DataLoader(batch, 2))

    check(OPTIMIZERS[name], loop, Lit)


class WithLoss(Plane):
    def forward(self, batch):
        return {"loss": super().forward(batch)}


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_hugging_face_trainer(name, tmp_path):
    def loop(model, optimizer, batch):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=5,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_grad_norm=100,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        data = [{"batch": row} for row in batch]
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, optimizers=(optimizer, None)
        )
        trainer.train()

    check(OPTIMIZERS[name], loop, WithLoss)


def test_an_optimiser_that_accelerate_has_wrapped():
    check(lambda model: Accelerator(cpu=True).prepare(OPTIMIZERS["momentum"](model)))


def test_under_opacus_the_control_is_made_of_privatised_gradients(api):
    problem, released, controls, sent = Regression(sites=2, steps=3), [], [], []

    def private(context):
        model = problem.model()
        engine = opacus.PrivacyEngine()
        model, optimizer, loader = engine.make_private(
            module=model,
            optimizer=problem.optimizer(model),
            data_loader=problem.loader(site_of(context) + 2),
            noise_multiplier=5.0,
            max_grad_norm=0.1,
        )
        released.append(draws := [])
        account = optimizer.step_hook  # Opacus calls it with each noised gradient
        weight = next(model.parameters())
        optimizer.attach_step_hook(lambda each: (account(each), draws.append(weight.grad.clone())))
        return model, optimizer, loader

    def client_fn(context):
        model, optimizer, loader = private(context)
        return ScaffoldClient(context, model, loader, problem.loss, optimizer, steps=3).to_client()

    app = ClientApp(client_fn if api == "numpy-client" else None)

    def handle(message, context):
        model, optimizer, loader = private(context)
        with correct_drift(message, context, model, optimizer) as local:
            problem.loop(model, optimizer, loader)
        return local.reply(num_examples=len(loader.dataset))

    def respond(site, message, context):
        reply = federation.handle(message, context)
        if header(message)["task"] == "enrol":  # it could share its noise with round 1
            assert not any(header(reply)["names"].values()) and not read_site_state(context)
            released.clear()
        else:
            controls.append(read_site_state(context).control["weight"])
        sent.extend(name for record in reply.content.values() for name in record)
        return reply

    if api == "message":
        app.train()(handle)
    torch.manual_seed(0)
    federation = Federation(app, 2)
    federation.respond = respond
    train(api, federation, problem.initial(), 2)
    assert [len(draws) for draws in released] == [3] * 4 and "loss" not in sent
    assert_allclose(controls, np.mean(released, axis=1), rtol=0, atol=1e-12)


def test_under_opacus_the_training_data_is_not_evaluated_on():
    problem = Regression()
    model, optimizer, loader = opacus.PrivacyEngine().make_private(
        module=(model := problem.model()),
        optimizer=problem.optimizer(model),
        data_loader=problem.loader(2),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    parts = problem.federation("message").context(0), model, loader, problem.loss, optimizer
    arrays = list(problem.initial().values())
    with pytest.raises(ScaffoldError, match="Give an eval_loader"):
        ScaffoldClient(*parts).evaluate(arrays, {})
    assert ScaffoldClient(*parts, eval_loader=problem.loader(0)).evaluate(arrays, {})[1] == 4
