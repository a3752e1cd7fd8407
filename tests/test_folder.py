"""The server's folder: slow disks, readers, many sites, and what release 0.4 has damaged."""

import os
import shutil
import time

import numpy as np
import pytest
import safetensors.numpy

from flwr_scaffold import ScaffoldError
from flwr_scaffold._core.storage import digest
from flwr_scaffold._server.stored.ledger import Entry, Ledger, LedgerMetadata
from flwr_scaffold._server.stored.spill import Spilled, SpillFile
from flwr_scaffold.clientapp import ScaffoldMod, correct_gradients
from flwr_scaffold.serverapp import Scaffold

from .fedavg import fedavg_app
from .federation import Federation, train, warnings_in
from .released import FIXTURES

START = {"0": np.linspace(0, 1, 50, dtype="f")}


def six_sites(**options):
    """f_i = ‖x − i‖², so that the optimum is 2.5."""

    def fit(site, number, arrays):
        (x,) = arrays
        return {"0": x - 0.1 * correct_gradients([2 * (x - np.float32(site))])[0]}, 1

    return Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 6, **options)


class Subclass(Scaffold):
    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, replies)


@pytest.mark.parametrize("options", [{"outlier_limit": 5}, {"kind": Subclass}], ids=str)
def test_a_slow_disk_gets_the_controls_that_it_was_given(options, tmp_path, monkeypatch):
    save = safetensors.numpy.save_file
    monkeypatch.setattr(safetensors.numpy, "save_file", lambda *a: time.sleep(0.01) or save(*a))
    options |= {"state_dir": tmp_path, "quorum": 0.6, "timeout": 99}
    run = train("message", six_sites(seconds={4: 2.5, 5: 3.5}), START, 8, **options)
    assert run.total("late") and run.strategy.check_control() < 1e-15


def test_spilled_arrays_keep_their_values_and_their_space_is_reused_after_them():
    file = SpillFile()
    held = Spilled({"group": {"x": np.ones(9)}}, file).read()["group"]["x"][2:]
    for _ in range(3):
        Spilled({"group": {"x": np.zeros(9)}}, file)
    assert held.tolist() == [1] * 7
    size = os.fstat(file._file.fileno()).st_size
    del held
    both = [Spilled({"group": {"x": np.full(9, k)}}, file) for k in (2.0, 3.0)]
    assert [each.read()["group"]["x"][0] for each in both] == [2, 3]
    assert os.fstat(file._file.fileno()).st_size == size


def test_a_folder_that_the_race_has_damaged_resumes(tmp_path, caplog):
    folder = shutil.copytree(FIXTURES / "release-0.4/damaged", tmp_path / "run")
    run = train("message", six_sites(), START, 70, state_dir=folder)
    assert 1 < min(run.metrics) < 30 and run.final["0"] == pytest.approx(2.5, abs=1e-4)
    (warning,) = warnings_in(caplog)
    assert "is damaged, and was dropped" in warning and run.strategy.check_control() < 1e-15


def test_the_rounding_of_ten_thousand_controls_is_no_damage():
    ledger = Ledger(None, {}, LedgerMetadata())
    for number in range(2):
        for site, value in enumerate(np.random.default_rng(0).normal(2, 0.3, (10_000, 1))):
            ledger.put(version := digest(control := {"x": value * (1 + number / 3)}), control)
            entry = Entry(weight=1, version=version, squared_norm=control["x"][0] ** 2)
            ledger.enter(str(site), entry, control)
    ledger.total["x"] *= 1 + 1e-12  # a few more rounds leave as much
    assert ledger.check() < 1e-11
    ledger.total["x"] += 2  # as if one site had been counted twice
    with pytest.raises(ScaffoldError, match="not the mean"):
        ledger.check()


def test_a_reader_that_blocks_the_rename_only_delays_the_checkpoint(tmp_path, monkeypatch):
    """Windows answers so while another process has the file open."""
    replace, refusals = os.replace, []

    def as_on_windows(source, target):
        if os.path.exists(target) and len(refusals) < 3:  # noqa: PTH110
            refusals.append(target)
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", as_on_windows)
    train("message", six_sites(), START, 2, state_dir=tmp_path)
    assert refusals == [tmp_path / "checkpoint.safetensors"] * 3
    assert list(train("message", six_sites(), START, 3, state_dir=tmp_path).metrics) == [3]
