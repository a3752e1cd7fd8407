"""The ``flwr-scaffold`` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ._core.errors import ScaffoldError
from ._report.table import Run, describe


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("flwr-scaffold", description="Look into SCAFFOLD runs.")
    report = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "report", help="list a run's sites, check its controls, and draw its history"
    )
    report.add_argument("folders", nargs="+", type=Path, metavar="STATE_DIR")
    report.add_argument(
        "--output",
        type=Path,
        default=Path("scaffold-report.png"),
        help="where to save the figure (default: %(default)s)",
    )
    given = parser.parse_args(arguments)
    try:
        runs = [Run.read(folder) for folder in given.folders]
        print(*map(describe, runs), sep="\n\n")
        _draw(runs, given.output)
    except ScaffoldError as error:
        print(error, file=sys.stderr)
        return 1
    return 0 if all(run.sound for run in runs) else 1


def _draw(runs: list[Run], output: Path) -> None:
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
