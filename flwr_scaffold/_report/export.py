"""A model as a file of the kind that its suffix names."""

import zipfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from .._core.algorithm import Arrays
from .._core.errors import ScaffoldError


def save(model: Arrays, path: Path) -> None:
    model = {name: np.asarray(array, order="C") for name, array in model.items()}
    if (suffix := path.suffix.lower()) in ("", ".safetensors"):
        safetensors.numpy.save_file(model, path, {"format": "pt"})
    elif suffix == ".npz":
        # np.savez takes the names as keywords, so an array called "file" would break it.
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in model.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
    elif suffix in (".pt", ".pth"):
        try:
            import torch
        except ModuleNotFoundError:
            raise ScaffoldError(f"{path} needs torch. Install it, or export an .npz.") from None
        with path.open("wb") as file:
            torch.save({name: torch.tensor(array) for name, array in model.items()}, file)
    else:
        raise ScaffoldError(f"Cannot write {path}. End --output in .safetensors, .npz or .pt.")
