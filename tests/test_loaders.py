"""`ScaffoldClient` takes any loader that a plain loop takes."""

import itertools

import pytest
import torch
from flwr.clientapp import ClientApp
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from flwr_scaffold import ScaffoldClient, ScaffoldError
from flwr_scaffold._torch import batches

from .federation import Federation, train
from .problems import arrays_of

SEQUENCES, LABELS = (
    torch.arange(6.0).view(6, 1, 1).expand(6, 5, 2),
    torch.zeros(6, dtype=torch.int64),
)
BATCHES = [(SEQUENCES[rows].transpose(0, 1), LABELS[rows]) for rows in torch.arange(6).split(2)]


class TimeFirst(nn.Module):
    """Always answers 0, and notes the examples that it is shown."""

    def __init__(self, seen):
        super().__init__()
        self.scores, self.seen = nn.Parameter(torch.tensor([5.0, 0.0])), seen

    def forward(self, sequences):
        self.seen.append(sequences[0, :, 0].int().tolist())
        return self.scores.expand(sequences.shape[1], 2)


def run(make_loader, rounds=1, evaluate=0.0, loss=cross_entropy, **options):
    seen = []

    def client_fn(context):
        model = TimeFirst(seen)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return ScaffoldClient(context, model, make_loader(), loss, optimizer, **options).to_client()

    federation, initial = Federation(ClientApp(client_fn), 1), arrays_of(TimeFirst([]))
    return train(
        "numpy-client",
        federation,
        initial,
        rounds,
        fraction_evaluate=evaluate,
        evaluate_metrics_aggregation_fn=lambda each: each[0][1],
    ), seen


def collated():
    def collate(rows):
        return torch.stack([row[0] for row in rows], 1), torch.stack([row[1] for row in rows])

    return DataLoader(TensorDataset(SEQUENCES, LABELS), 2, collate_fn=collate)


class Stream(IterableDataset):
    def __init__(self, endless):
        self.endless = endless

    def __iter__(self):
        return itertools.cycle(BATCHES) if self.endless else iter(BATCHES)


@pytest.mark.parametrize("make_loader", [collated, lambda: BATCHES])
def test_time_first_batches(make_loader):
    done, _ = run(make_loader, evaluate=1.0)
    assert done.strategy.members["0"].weight == 6 and done.evaluations[1]["accuracy"] == 1


def test_a_count_that_may_be_wrong_is_not_taken_in_silence(caplog):
    tagged = [(inputs, torch.zeros(5, 2)) for inputs, _ in BATCHES]
    run(lambda: tagged, loss=lambda outputs, _: outputs.sum())
    assert "Counted 15 examples" in caplog.text
    caplog.clear()
    done, _ = run(lambda: tagged, loss=lambda outputs, _: outputs.sum(), num_examples=6)
    assert done.strategy.members["0"].weight == 6 and "Counted" not in caplog.text


@pytest.mark.parametrize("make_loader", [lambda: Stream(True), lambda: itertools.cycle(BATCHES)])
def test_an_endless_loader_needs_its_size_stated(make_loader):
    with pytest.raises(ScaffoldError, match="num_examples"):
        run(make_loader, steps=10)
    done, seen = run(make_loader, evaluate=1.0, steps=10, num_examples=6)
    assert done.strategy.members["0"].weight == 6 and len(seen) == 3 * 10


@pytest.mark.parametrize(
    "make_loader", [collated, lambda: BATCHES, lambda: DataLoader(Stream(False), None)]
)
def test_short_rounds_move_through_an_unshuffled_loader(make_loader):
    _, seen = run(make_loader, rounds=3, steps=2)
    assert seen[3:] == [[0, 1], [2, 3], [4, 5]] * 2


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
