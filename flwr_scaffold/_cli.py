"""The ``flwr-scaffold`` command."""

import argparse
import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from ._core.errors import ScaffoldError, printable
from ._core.layout import is_positional
from ._report import export, table
from ._report.metric import Metric, metrics_of
from ._report.stored import StoredRun
from ._report.verdict import verdict
from ._server.stored import checkpoint


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack the letters of a site's id
        sys.stdout.reconfigure(errors="backslashreplace")
    given = _parser().parse_args(arguments)
    try:
        if checkpoint.is_part_of_a_run(given.output):
            raise ScaffoldError(f"{given.output} is part of the run's state. Name another file.")
        if given.command == "export":
            return _export(given.folder, given.output)
        flags = dict.fromkeys(given.higher, "max") | dict.fromkeys(given.lower, "min")
        return _report(given.folders, flags, given.output)
    except (ScaffoldError, OSError) as error:
        print(printable(str(error)), file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("flwr-scaffold", description="Look into SCAFFOLD runs.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    report = commands.add_parser(
        "report", help="list a run's sites, check its controls, compare runs, and draw them"
    )
    report.add_argument("folders", nargs="+", type=Path, metavar="STATE_DIR")
    meaning = "where to save the figure (default: %(default)s)"
    report.add_argument("--output", type=Path, default="scaffold-report.png", help=meaning)
    for word in "higher", "lower":
        meaning = f"a metric that is better when {word} (default: the run's mode, or by its name)"
        report.add_argument(f"--{word}", action="append", default=[], metavar="NAME", help=meaning)
    save = commands.add_parser("export", help="save the model that a run would return")
    save.add_argument("folder", type=Path, metavar="STATE_DIR")
    save.add_argument("--output", type=Path, required=True, help="a .safetensors, .npz or .pt file")
    return parser


def _report(folders: list[Path], flags: dict[str, str], output: Path) -> int:
    runs = [StoredRun.read(folder) for folder in folders]
    metrics = metrics_of(runs, flags)
    blocks = [
        opening := verdict(runs, metrics),
        *(table.compare(runs, metric) for metric in metrics),
        *(table.by_site(runs, metric) for metric in metrics),
        *map(table.describe, runs),
    ]
    print(*filter(None, blocks), sep="\n\n")
    _draw(runs, metrics, opening, output)
    return 0 if all(run.is_sound for run in runs) else 1


def _draw(runs: list[StoredRun], metrics: list[Metric], title: str, output: Path) -> None:
    try:
        from ._report.figure import draw
    except ModuleNotFoundError:
        print("\nFor the figure, install matplotlib (flwr-scaffold's `plot` extra).")
        return
    with _saving(output):
        draw(runs, metrics, title).savefig(output, dpi=120)
    print(f"\nThe figure is in {output}")


def _export(folder: Path, output: Path) -> int:
    state, _ = checkpoint.load(folder)
    with _saving(output):
        export.save(state.final_model(), output)
    if best := state.best:
        which = f"of round {best.round} of {state.round}, the best by {printable(best.monitor)},"
    else:
        which = f"after round {state.round}"
    print(f"The model {which} is in {output}")
    if is_positional(state.model.result):
        print(
            "The run never saw the arrays' names, so they are numbered. Load them with\n"
            "  {name: saved[str(index)] for index, name in enumerate(model.state_dict())}"
        )
    return 0


@contextmanager
def _saving(output: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, ValueError) as error:
        raise ScaffoldError(f"Could not save {output}: {error}. Name another --output.") from error
