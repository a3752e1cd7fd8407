"""The ``flwr-scaffold`` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from ._core.errors import ScaffoldError
from ._core.layout import is_positional
from ._report.stored import StoredRun
from ._report.table import compare, describe
from ._server.stored import checkpoint


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("flwr-scaffold", description="Look into SCAFFOLD runs.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    report = commands.add_parser(
        "report", help="list a run's sites, check its controls, compare runs, and draw them"
    )
    report.add_argument("folders", nargs="+", type=Path, metavar="STATE_DIR")
    report.add_argument(
        "--output",
        type=Path,
        default=Path("scaffold-report.png"),
        help="where to save the figure (default: %(default)s)",
    )
    export = commands.add_parser("export", help="save the model that a run would return")
    export.add_argument("folder", type=Path, metavar="STATE_DIR")
    export.add_argument("--output", type=Path, required=True, help="a safetensors file")
    given = parser.parse_args(arguments)
    try:
        if given.command == "export":
            return _export(given.folder, given.output)
        return _report(given.folders, given.output)
    except ScaffoldError as error:
        print(error, file=sys.stderr)
        return 1


def _report(folders: list[Path], output: Path) -> int:
    runs = [StoredRun.read(folder) for folder in folders]
    print(*map(describe, runs), sep="\n\n")
    if len(runs) > 1:
        print(f"\n{compare(runs)}")
    _draw(runs, output)
    return 0 if all(run.sound for run in runs) else 1


def _draw(runs: list[StoredRun], output: Path) -> None:
    try:
        from ._report.figure import draw
    except ModuleNotFoundError:
        print("\nFor the figure, install matplotlib (flwr-scaffold's `plot` extra).")
        return
    try:
        draw(runs).savefig(output, dpi=120)
    except (OSError, ValueError) as error:
        raise ScaffoldError(f"Could not save {output}: {error}. Name another --output.") from error
    print(f"\nThe figure is in {output}")


def _export(folder: Path, output: Path) -> int:
    state, _ = checkpoint.load(folder)
    if output.exists() and output.resolve() in checkpoint.files(folder.resolve()):
        raise ScaffoldError(f"{output} is part of the run's state. Name another --output.")
    model = {name: np.asarray(array, order="C") for name, array in state.model.result.items()}
    try:
        safetensors.numpy.save_file(model, output, {"format": "pt"})
    except (OSError, safetensors.SafetensorError) as error:
        raise ScaffoldError(f"Could not save {output}: {error}. Name another --output.") from error
    print(f"The model after round {state.round} is in {output}")
    if is_positional(model):
        print(
            "The run never saw the arrays' names, so they are numbered. Load them with\n"
            "  {name: saved[str(index)] for index, name in enumerate(model.state_dict())}"
        )
    return 0
