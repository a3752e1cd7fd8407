"""Made-up readings. Each thermometer sees its own narrow band of temperatures."""

import numpy as np

DEGREE = 2


def readings(site: int, sites: int) -> tuple[np.ndarray, np.ndarray]:
    """The powers of each raw reading, and the true temperature, both scaled to about ±1."""
    random = np.random.default_rng(site)
    raw = (2 * (site + random.random(50)) / sites) - 1
    true = np.sin(2.5 * raw) + random.normal(0, 0.05, len(raw))
    return np.polynomial.legendre.legvander(raw, DEGREE), true


def pooled_fit(sites: int) -> np.ndarray:
    """The yardstick, which real devices could not compute."""
    powers, true = zip(*(readings(site, sites) for site in range(sites)), strict=True)
    return np.linalg.lstsq(np.concatenate(powers), np.concatenate(true), rcond=None)[0]
