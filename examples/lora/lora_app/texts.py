"""Each site's lines of text."""

import random
from itertools import product
from pathlib import Path

# Three sites that write about different things in different ways.
_TEMPLATES = {
    "Forecast for the {}: {} by {}.": [
        ["coast", "hills", "valley", "islands"],
        ["light rain", "strong wind", "thick fog", "clear skies"],
        ["dawn", "noon", "evening"],
    ],
    "{} the {} for {} minutes, then season.": [
        ["Roast", "Simmer", "Steam", "Fry"],
        ["onions", "carrots", "lentils", "mushrooms"],
        ["five", "ten", "twenty"],
    ],
    "Ticket: the {} {} after the {}.": [
        ["printer", "router", "laptop", "scanner"],
        ["restarts", "freezes", "overheats", "disconnects"],
        ["update", "power cut", "move"],
    ],
}


def load(folder: str) -> list[tuple[list[str], list[str]]]:
    """For each site, its training lines and the tenth of its lines that is held out."""
    if not folder:
        sites = [
            [form.format(*picks) for picks in product(*words)] for form, words in _TEMPLATES.items()
        ]
    elif not (sites := [_read(path) for path in sorted(Path(folder).glob("*.txt"))]):
        raise ValueError(f"{folder} has no .txt file. Put one there for each site.")
    for lines in sites:
        random.Random(0).shuffle(lines)
    return [(lines[len(lines) // 10 + 1 :], lines[: len(lines) // 10 + 1]) for lines in sites]


def _read(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if len(lines) < 2:
        raise ValueError(f"{path} needs at least two lines: each line is one example.")
    return lines
