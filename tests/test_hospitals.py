"""examples/hospitals: its result on the real data, and its reading of files."""

import logging
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from examples.hospitals.demo import pooled_fit
from examples.hospitals.hospitals import records, server_app
from flwr_scaffold import Scaffold

from .federation import warnings_in
from .hospitals import in_process

HEART = Path(__file__).parents[2] / "shared" / "data" / "heart"
needs_data = pytest.mark.skipif(not HEART.exists(), reason="needs the UCI files in ../shared")


def distance(model):
    """The largest distance of a coefficient from the pooled fit's, in standard errors."""
    pooled, errors = pooled_fit(HEART)
    return np.max(np.abs(model - pooled) / errors)


@needs_data
@pytest.mark.parametrize(
    ("secure", "options"), [(False, {}), (True, {}), (False, {"outlier_limit": 5})], ids=str
)
def test_the_run_stops_by_itself_at_the_pooled_fit(secure, options, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "flwr.scaffold")
    monkeypatch.setattr(server_app, "Scaffold", partial(Scaffold, **options))
    assert distance(in_process(HEART, 100, secure)) < 0.02
    assert 5 < len(re.findall(r"Round \d+/100", caplog.text)) < 30 and not warnings_in(caplog)


@needs_data
def test_fedavg_stops_short(monkeypatch):
    monkeypatch.setattr(server_app, "Scaffold", partial(Scaffold, controls=False))
    assert distance(in_process(HEART, 30)) > 1


@needs_data
def test_raw_columns_get_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(server_app, "pooled_scales", lambda _: (np.zeros(10), np.ones(10)))
    in_process(HEART, 1)
    (warning,) = warnings_in(caplog)
    assert "very different scales" in warning


def test_a_secure_hospital_refuses_the_query(tmp_path):
    with pytest.raises(RuntimeError, match="only its part of a secure sum"):
        in_process(tmp_path, 1, node_config={"secure": True})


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
    complete = [[50, 1, 3, 120, 200, 0, 1, 150, 0, 1.5], [40, 0, 2, 130, 0, 0, 0, 170, 1, 0]]
    assert features.tolist() == complete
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
