"""The examples' own apps, in this process. `test_engines.py` has them under `flwr run`."""

import json
import math
import random
import re
import shutil
import tomllib
import zipfile
from importlib import import_module
from pathlib import Path

import datasets
import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
from flwr.cli.build import build
from opacus.accountants import RDPAccountant

from examples.broken import demo as broken
from examples.fashion.fashion import data
from examples.lora.lora_app import texts
from examples.private.private import task as private
from examples.slow import demo as slow

from .federation import Federation, train

EXAMPLES = Path(__file__).parents[1] / "examples"


def load(name, sites=None, **overrides):
    """A federation of the example's ClientApp, and a function that runs its ServerApp on it."""
    app = tomllib.loads((EXAMPLES / name / "pyproject.toml").read_text())["tool"]["flwr"]["app"]
    client, server = (
        import_module(f"examples.{name}.{app['components'][side].removesuffix(':app')}").app
        for side in ("clientapp", "serverapp")
    )
    config = app["config"] | overrides
    sites = sites or config["sites"]
    federation = Federation(client, sites, config)
    return federation, lambda: federation.serve(server)


@pytest.mark.parametrize("name", sorted(demo.parent.name for demo in EXAMPLES.glob("*/demo.py")))
def test_a_copy_of_each_example_is_a_whole_bundle(name, tmp_path, monkeypatch):
    app = shutil.copytree(EXAMPLES / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    build(app)
    with zipfile.ZipFile(next(tmp_path.glob("*.fab"))) as bundle:
        assert "fab-format-version = 1" in bundle.read("pyproject.toml").decode()
        code = {path: bundle.read(path).decode() for path in bundle.namelist() if ".py" in path}
    assert {str(path.relative_to(app)) for path in app.glob("*/*.py")} <= code.keys()
    assert not [
        path
        for path in code
        if "/" in path and "examples" in re.findall(r"(?:from|import) (\w+)", code[path])
    ]


def test_with_slow_sites_only_scaffold_learns_their_digits_in_time():
    config = tomllib.loads((EXAMPLES / "slow/pyproject.toml").read_text())["tool"]["flwr"]["app"]
    config = config["config"] | {"rounds": 20, "sites": 8, "slow-sites": 2}
    scaffold, fedavg = (slow.curve(config | {"controls": controls}) for controls in (True, False))
    assert scaffold[0][-1] == fedavg[0][-1] == 40 and scaffold[1][-1] > fedavg[1][-1] + 0.05


def test_the_client_example_beats_fedavg(tmp_path):
    accuracies = {}
    for strategy in "scaffold", "fedavg":
        load("client", strategy=strategy, rounds=20, output=str(tmp_path))[1]()
        accuracies[strategy] = json.loads((tmp_path / "accuracy.json").read_text())[-1]
    assert accuracies["scaffold"] >= 0.9 and accuracies["scaffold"] > accuracies["fedavg"] + 0.05


def test_the_guard_keeps_the_gain_on_the_digits(caplog):
    task = import_module("examples.client.digits.task")
    initial = dict(zip(["weight", "bias"], task.get_weights(task.make_model(0)), strict=True))
    run = train("numpy-client", load("client")[0], initial, 40, fraction=0.25, seed=0, guard=True)
    images, labels = (tensor.numpy() for tensor in task.load_data(0)[1].tensors)
    guesses = (images @ run.final["weight"].T + run.final["bias"]).argmax(1)
    assert (guesses == labels).mean() >= 0.93 and "diverging" not in caplog.text


def test_the_sensors_reach_the_pooled_fit_where_fedavg_does_not(capsys):
    distances = []
    for controls in True, False:
        load("sensors", controls=controls)[1]()
        distances.append(float(capsys.readouterr().out.splitlines()[-1].split()[2]))
    assert distances[0] < 1e-4 and distances[1] > 0.02


def test_the_audits_on_the_digits_are_near_their_bound(tmp_path, caplog):
    load("anchors", output=str(tmp_path), steps="1,8", **{"rounds-per-setting": 3})[1]()
    audits = json.loads((tmp_path / "audits.json").read_text())
    ratios = [
        audit["squared_residual"] / audit["noise_bound"] for audit in audits if audit["steps"] == 8
    ]
    assert len(ratios) == 30 and 0.6 < np.mean(ratios) < 1.5
    assert max(audit["mean_error"] for audit in audits) < 1e-6 and "diverging" not in caplog.text


@pytest.mark.parametrize("deal", [data.shards, lambda *given: data.dirichlet(*given, alpha=0.3)])
def test_a_split_deals_each_image_once_and_unevenly(deal):
    labels = np.arange(1000) % 10
    shares = deal(labels, 10, 0)
    assert sorted(np.concatenate(shares)) == list(range(1000))
    assert np.mean([np.bincount(labels[share]).max() / len(share) for share in shares]) > 0.3


def test_fashion_reads_the_hubs_layout(monkeypatch):
    pixels = np.arange(2 * 28 * 28).reshape(2, 28, 28).astype(np.uint8)
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(10))
    split = datasets.Dataset.from_dict({"image": list(pixels), "label": [3, 9]}, features)
    hub = {"zalando-datasets/fashion_mnist": datasets.DatasetDict(train=split, test=split)}
    monkeypatch.setattr(datasets, "load_dataset", lambda path, **_: hub[path])
    images, labels = data.load.__wrapped__("", "test")
    assert torch.equal(images, torch.tensor(pixels[:, None]) / 255) and labels.tolist() == [3, 9]


def test_lora_moves_its_adapters_only_and_learns(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    lines = [line for training, _ in texts.load("") for line in training]
    tokenizer.train_from_iterator(lines, tokenizers.trainers.WordLevelTrainer(special_tokens=["?"]))
    base = tmp_path / "base"
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="?").save_pretrained(
        base
    )
    torch.manual_seed(0), random.seed(0)
    shape = {"n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}
    config = transformers.GPT2Config(vocab_size=tokenizer.get_vocab_size(), **shape)
    transformers.GPT2LMHeadModel(config).save_pretrained(base)

    federation, run = load("lora", 3, model=str(base), output=str(tmp_path / "adapter"))
    run()
    names = {
        name for *_, fields in federation.sent for name in fields.get("names", {}).get("model", [])
    }
    assert len(names) == 2 and all("lora_" in name for name in names)
    words, losses = torch.tensor([tokenizer.encode(lines[0]).ids]), []
    for folder in "adapter", "adapter/site-0":
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        before = model(words, labels=words).loss
        losses.append(
            peft.PeftModel.from_pretrained(model, tmp_path / folder)(words, labels=words).loss
        )
    assert losses[1] < losses[0] < before


def test_the_private_run_stops_within_every_budget_also_across_a_resume(tmp_path, capsys):
    for rounds in 2, 100, 101:
        load("private", budget=2.5, rounds=rounds, output=str(tmp_path))[1]()
    lines = map(json.loads, (tmp_path / "server/history.jsonl").read_text().splitlines())
    rounds = sum(line["kind"] == "train" for line in lines)

    def spent(site, rounds):
        batches, accountant = math.ceil(len(private.load(site, 4)) / 64), RDPAccountant()
        accountant.history = [(3.0, 1 / batches, 2 * batches * rounds)]
        return accountant.get_epsilon(1e-5)

    assert rounds > 2 and spent(0, rounds) <= 2.5 < spent(0, rounds + 1)
    printed = capsys.readouterr().out.splitlines()[-4:]
    assert printed == [f"Site {k} has spent ε = {spent(k, rounds):.2f} of 2.5." for k in range(4)]


def test_with_broken_sites_only_the_limit_learns_every_digit():
    config = tomllib.loads((EXAMPLES / "broken/pyproject.toml").read_text())["tool"]["flwr"]["app"]
    config = config["config"] | {"rounds": 12, "sites": 10, "broken-sites": 1}
    scaffold, median = (
        broken.curve(config | {"strategy": k})[-1] for k in ("Scaffold", "FedMedian")
    )
    assert scaffold > 0.8 and scaffold > median + 0.1
