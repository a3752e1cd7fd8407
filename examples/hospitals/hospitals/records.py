"""What the hospitals have agreed on, and reading one's file of the UCI Heart Disease data."""

import csv
import math
from contextlib import suppress
from pathlib import Path

import numpy as np
from flwr.app import Context

HOSPITALS = ["cleveland", "hungarian", "switzerland", "va"]
COLUMNS = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num".split(",")  # noqa: SIM905
FEATURES = 10  # most hospitals did not record the next three
TERMS = [*COLUMNS[:FEATURES], "intercept"]

# Rough means and deviations, agreed beforehand, for a study in which no hospital shows its own.
CENTRE = np.array([55, 0.5, 3, 130, 220, 0.2, 0.5, 140, 0.5, 1])
SCALE = np.array([10, 0.5, 1, 20, 100, 0.4, 1, 25, 0.5, 1])


def file_of(hospital: str, folder: str) -> Path:
    return Path(folder) / f"processed.{hospital}.data"


def own_file(context: Context) -> Path:
    node = context.node_config
    if "data-file" in node:  # a real SuperNode knows its own file, and no other
        return Path(node["data-file"])
    return file_of(HOSPITALS[node["partition-id"]], context.run_config["data"])


def read(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The features, and whether there is disease, for each complete record."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from error
    lines, records, sniffer = text.splitlines(), [], csv.Sniffer()
    sniffer.preferred = [";", "\t", ","]  # beside a semicolon, a comma is a decimal mark
    try:
        delimiter = sniffer.sniff(next(filter(str.strip, lines), ","), ",;\t").delimiter
    except csv.Error as error:
        raise ValueError(
            f"{path} does not start with a record or the header. Remove what is above."
        ) from error
    for number, row in enumerate(csv.reader(lines, delimiter=delimiter), 1):
        cells = [cell.strip() for cell in row]
        if not any(cells[len(COLUMNS) :]):  # separators that a spreadsheet left at the end
            del cells[len(COLUMNS) :]
        if not any(cells) or [cell.lower() for cell in cells] == COLUMNS:
            continue
        if len(cells) != len(COLUMNS):
            raise ValueError(
                f"{path}, line {number}: {len(cells)} columns, not {len(COLUMNS)}. "
                f"Each line must hold {delimiter.join(COLUMNS)}."
            )
        values = [_number(cell, f"{path}, line {number}") for cell in cells]
        records.append([*values[:FEATURES], values[-1]])
    complete = np.array([record for record in records if not np.isnan(record).any()])
    if not len(complete):
        raise ValueError(f"{path} has no complete record. Check that it is the right file.")
    return complete[:, :-1], (complete[:, -1] > 0).astype(float)


def _number(cell: str, place: str) -> float:
    with suppress(ValueError):
        if not math.isinf(value := math.nan if cell in ("?", "") else float(cell)):
            return value
    raise ValueError(
        f"{place}: {cell!r} is not a number. Write decimals with a point and a missing value "
        f"as ?. A header, if there is one, must be {','.join(COLUMNS)}."
    )
