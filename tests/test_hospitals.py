"""examples/hospitals: its result on the real data, and its reading of files."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from examples.hospitals.demo import pooled_fit
from examples.hospitals.hospitals import client_app, records, server_app

from .fedavg import fedavg
from .federation import Federation
from .hospitals import in_process
from .problems import Problem, flat

HEART = Path(__file__).parents[2] / "shared" / "data" / "heart"
needs_data = pytest.mark.skipif(not HEART.exists(), reason="needs the UCI files in ../shared")


def distance(model):
    pooled = pooled_fit(HEART)
    return np.linalg.norm(model - pooled) / np.linalg.norm(pooled)


@needs_data
@pytest.mark.parametrize("guard", [False, True])
def test_scaffold_reaches_the_pooled_fit(guard):
    rounds, bound = (25, 1e-3) if guard else (60, 1e-10)
    assert distance(in_process(HEART, rounds, guard=guard)) < bound


@needs_data
def test_so_it_does_under_secure_aggregation(tmp_path):
    config = {"data": str(HEART), "output": str(tmp_path), "rounds": 22}
    config |= {"secure": True, "authenticated": False}
    Federation(client_app.app, 4, config).serve(server_app.app)
    assert distance(list(json.loads((tmp_path / "model.json").read_text()).values())) < 1e-3


@needs_data
def test_fedavg_does_not():
    @dataclass(kw_only=True)
    class Hospitals(Problem):
        sites: int = 4
        loss = staticmethod(torch.nn.functional.binary_cross_entropy_with_logits)

        def model(self):
            return torch.nn.Linear(10, 1).double()

        def loader(self, site):
            features, labels = records.read(records.file_of(records.HOSPITALS[site], HEART))
            data = TensorDataset(torch.tensor(features), torch.tensor(labels)[:, None])
            return DataLoader(data, None, sampler=[slice(None)])

    problem = Hospitals(steps=50, rate=0.1, sgd={"weight_decay": 0.01})
    assert 0.15 < distance(flat(fedavg(problem, 15))) < 0.25


ROWS = """\
50,1,3,120,200,0,1,150,0,1.5,?,?,?,0
61,0,4,?,250,1,2,110,1,.5,2,0,3,1
40,0,2,130,0,0,0,170,1,0,1,?,7,3
"""
HEADER = ",".join(records.COLUMNS) + "\n"


@pytest.mark.parametrize(
    "text",
    [
        ROWS,
        ROWS.replace("\n", "\r\n"),
        "\ufeff" + ROWS,
        ROWS.replace(",", ";"),
        ROWS.replace(",", "\t"),
        "\ufeff" + (HEADER.upper() + ROWS).replace(",", ";"),
        "\n" + ROWS.replace("\n", "\n,,,\n\n"),
        ROWS.replace("?", ""),
        ROWS.replace("\n", ",\n"),
    ],
)
def test_a_file_saved_another_way_reads_the_same(tmp_path, text):
    (tmp_path / "file").write_bytes(text.encode())
    features, labels = records.read(tmp_path / "file")
    unscaled = [[50, 1, 3, 120, 200, 0, 1, 150, 0, 1.5], [40, 0, 2, 130, 0, 0, 0, 170, 1, 0]]
    np.testing.assert_allclose(features * records.SCALE + records.CENTRE, unscaled, atol=1e-12)
    assert labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (ROWS.encode("utf-16"), "not UTF-8"),
        (ROWS.replace(",", ";").replace(".", ",").encode(), "line 1: '1,5' is not a number"),
        ((HEADER.replace("age,sex", "sex,age") + ROWS).encode(), "header, if there is one"),
        ((ROWS + "1,2,3\n").encode(), "line 4: 3 columns"),
        (ROWS.replace("120", "inf").encode(), "line 1: 'inf' is not a number"),
        (b"", "no complete record"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, data, words):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(ValueError, match=words):
        records.read(tmp_path / "file")


@needs_data
def test_an_outlier_limit_keeps_every_sound_hospital():
    assert distance(in_process(HEART, 30, outlier_limit=5)) < 1e-4
