"""A model as a file of the kind that its suffix names."""

import zipfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from .._core.algorithm import Arrays
from .._core.errors import ScaffoldError


def save(model: Arrays, path: Path) -> None:
    writers = {
        "": _safetensors,
        ".safetensors": _safetensors,
        ".npz": _npz,
        ".pt": _pt,
        ".pth": _pt,
    }
    if not (write := writers.get(path.suffix.lower())):
        raise ScaffoldError(f"Cannot write {path}. End --output in .safetensors, .npz or .pt.")
    try:
        write({name: np.asarray(array, order="C") for name, array in model.items()}, path)
    except (OSError, safetensors.SafetensorError) as error:
        raise ScaffoldError(f"Could not save {path}: {error}. Name another --output.") from error


def _safetensors(model: Arrays, path: Path) -> None:
    safetensors.numpy.save_file(model, path, {"format": "pt"})


def _npz(model: Arrays, path: Path) -> None:
    """`np.savez` takes names as keywords, so that an array called "file" would break it."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in model.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _pt(model: Arrays, path: Path) -> None:
    try:
        import torch
    except ModuleNotFoundError:
        raise ScaffoldError(f"{path} needs torch. Install it, or export a .safetensors.") from None
    with path.open("wb") as file:
        torch.save({name: torch.tensor(array) for name, array in model.items()}, file)
