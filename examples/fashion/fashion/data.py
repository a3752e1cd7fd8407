"""Fashion-MNIST from the hub or from IDX files, and ways to deal it out unevenly."""

import gzip
from functools import cache
from pathlib import Path

import numpy as np
import torch


@cache
def load(folder: str, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The "train" or "test" images in [0, 1], and their labels. With no folder, from the hub."""
    images, labels = _from_idx(Path(folder), split) if folder else _from_hub(split)
    return torch.tensor(images).unsqueeze(1) / 255, torch.tensor(labels, dtype=torch.int64)


def shards(labels: np.ndarray, sites: int, seed: int, per_site: int = 2) -> list[np.ndarray]:
    """Sort by label, cut into equal shards, and deal each site a few."""
    pieces = np.array_split(np.argsort(labels, kind="stable"), sites * per_site)
    hands = np.random.default_rng(seed).permutation(len(pieces)).reshape(sites, per_site)
    return [np.concatenate([pieces[index] for index in hand]) for hand in hands]


def dirichlet(labels: np.ndarray, sites: int, seed: int, alpha: float) -> list[np.ndarray]:
    """Share out each label in Dirichlet(alpha) proportions: the smaller, the more uneven."""
    random, parts = np.random.default_rng(seed), []
    for label in np.unique(labels):
        rows = random.permutation(np.flatnonzero(labels == label))
        cuts = np.cumsum(random.dirichlet([alpha] * sites))[:-1] * len(rows)
        parts.append(np.split(rows, cuts.astype(int)))
    return [np.concatenate(share) for share in zip(*parts, strict=True)]


def _from_hub(split: str) -> tuple[np.ndarray, np.ndarray]:
    from flwr_datasets import FederatedDataset

    dataset = FederatedDataset(
        dataset="zalando-datasets/fashion_mnist", partitioners={"train": 1}, shuffle=False
    )
    columns = dataset.load_split(split).with_format("numpy")[:]
    return columns["image"], columns["label"]


def _from_idx(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    names = ["train"] if split == "train" else ["t10k", "test"]  # EMNIST says "test"
    return _read_idx(folder, names, "images"), _read_idx(folder, names, "labels")


def _read_idx(folder: Path, names: list[str], kind: str) -> np.ndarray:
    found = {
        path.name.removesuffix(".gz"): path
        for name in names
        for path in folder.glob(f"*{name}-{kind}?idx*")
    }
    if len(found) != 1:
        raise FileNotFoundError(
            f"{folder} must hold one file like {names[0]}-{kind}-idx?-ubyte[.gz], and has "
            f"{len(found)}. Give the absolute path of a folder with one data set."
        )
    (path,) = found.values()
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if data[:3] != b"\0\0\x08":
        raise ValueError(f"{path} is not an IDX file of bytes.")
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)
