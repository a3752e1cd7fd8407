"""Any mix of options, kinds of site and faults. `STORMS=100:2000` runs other seeds than CI's."""

import os
import threading
import time

import pytest
import safetensors.numpy

from .federation import arrays_in, warnings_in
from .oracle import best_round
from .storm import Storm

SEEDS = [*range(14), 32, 46, 329, 649]  # the last four have rare mixes
if "STORMS" in os.environ:
    SEEDS = range(*map(int, os.environ["STORMS"].split(":")))


@pytest.fixture
def slow_disk(monkeypatch):
    """The ledger's writer lags behind the round."""
    save = safetensors.numpy.save_file

    def lagging(*arguments):
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.003)
        save(*arguments)

    monkeypatch.setattr(safetensors.numpy, "save_file", lagging)


@pytest.mark.parametrize("seed", SEEDS)
def test_c_the_sites_counters_and_the_optimum_survive(seed, slow_disk, tmp_path, caplog):
    storm = Storm(seed, tmp_path)
    try:
        run = storm.run()
        storm.oracle.check_counts(warnings_in(caplog))
        assert storm.distance < 1e-3 or not storm.must_converge
        if "monitor" in storm.options:
            best = run.strategy.best
            assert best.round == best_round(storm.losses)
            assert arrays_in(best.model) == [
                x.tolist() for x in storm.losses[best.round][1].values()
            ]
        assert storm.is_secure or run.strategy.check_control() < 1e-12
        assert not [warning for warning in warnings_in(caplog) if "stored control" in warning]
    except Exception as error:
        error.add_note(f"In round {storm.number} of {storm}")
        raise
