"""What the server counts and remembers of its sites, and what a site leaves on its disk."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_equal
from torch.utils.data import DataLoader, TensorDataset

from flwr_scaffold import ScaffoldError
from flwr_scaffold._torch import batches

from .federation import after, train, warnings_in
from .problems import Quadratic
from .sites import descend, federate, loss

Q = Quadratic()
SECURE = {"secure_aggregation": True}


def test_a_first_round_that_is_offered_again_counts_each_site_once():
    federation, tries = Q.in_numpy("message"), []
    federation.lose(lambda site, _: tries.append(site) or len(tries) <= 4 or site == 0)
    metrics = train("message", federation, Q.initial(), 1).metrics[1]
    assert (metrics["scaffold/accepted"], metrics["scaffold/missed"]) == (3, 1)


def test_a_site_that_retire_after_has_dropped_can_be_retired():
    federation = Q.in_numpy("message")
    federation.lose(lambda site, number: site == 0 and 1 < number <= 3)
    retire = after({3: lambda run: run.strategy.retire(0)})
    run = train("message", federation, Q.initial(), 6, retire, retire_after=2)
    assert sorted(run.strategy.members) == ["1", "2", "3"] and federation.trained(6) == [1, 2, 3]


def test_a_resume_keeps_a_dormant_sites_back_off(tmp_path):
    def final(rounds, folder):
        federation = Q.in_numpy("message")
        federation.lose(lambda site, number: site == 0 and 1 < number < 21)
        return train("message", federation, Q.initial(), rounds, seed=0, state_dir=folder).final

    final(19, tmp_path)
    assert_equal(final(30, tmp_path), final(30, None))


def test_a_site_sweeps_what_a_kill_left_in_its_folder(tmp_path):
    def litter(_):
        for folder in tmp_path.glob("run-*/site-*"):
            (folder / ".tmpMcI43u").touch(), (folder / f"{'a' * 32}.partial").touch()

    train("message", Q.in_numpy("message", state_dir=tmp_path), Q.initial(), 2, after({1: litter}))
    assert [each.name for each in tmp_path.glob("*/*/*")] == ["state.safetensors"] * 4


def test_a_gradient_that_is_mostly_zero_drops_no_site_from_a_secure_sum(caplog):
    def loop(p, optimizer, site, number):
        used = site == 0 and number % 3 == 0
        descend(optimizer, lambda: loss(p["x"], site) + used * loss(p["y"], site))

    run = federate(loop, {"x": [0.0], "y": [0.5]}, 7, mod=SECURE, **SECURE)
    assert run.total("accepted") == 28 and not warnings_in(caplog)


def test_a_model_too_large_for_a_secure_sum_is_refused_at_the_start():
    federation = Q.in_numpy("message", **SECURE)
    with pytest.raises(ScaffoldError, match=r"45.0 M values.*room for 43.8 M"):
        train("message", federation, {"x": np.zeros(45_000_000, np.float16)}, 1, **SECURE)
    assert not federation.sent


class Marked(TensorDataset):
    mark = 0

    def __getitem__(self, index):
        return torch.tensor(self.mark)


def set_mark(_):
    torch.utils.data.get_worker_info().dataset.mark = 7


@pytest.mark.filterwarnings("ignore")
def test_the_exact_pass_starts_its_workers_as_the_loader_does():
    loader = DataLoader(Marked(torch.zeros(2)), 2, num_workers=1, worker_init_fn=set_mark)
    assert [batch.tolist() for batch, _ in batches.sized(loader)] == [[7, 7]]
