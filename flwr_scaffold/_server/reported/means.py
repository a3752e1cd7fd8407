"""The mean of the metrics that the sites report."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._core.errors import naming
from .log import Log
from .report import SiteMetrics


def mean_metrics(reports: Sequence[SiteMetrics], log: Log, task: str) -> dict[str, Any]:
    """Each metric's mean by examples, over the sites that report a finite value for it.

    A metric that is finite nowhere is NaN, so that a run which has diverged shows it.
    """
    reports = sorted(reports, key=lambda report: str(report.site))  # as sums round
    means = {}
    for name in dict.fromkeys(name for report in reports for name in report.metrics):
        having = [report for report in reports if name in report.metrics]
        if len({np.shape(report.metrics[name]) for report in having}) > 1:
            log.warn_once(f"The {task} metric {name!r} is left out: its lists differ in length.")
            continue
        values = np.array([report.metrics[name] for report in having], float)
        is_finite, examples = np.isfinite(values), np.array([site.examples for site in having])
        with np.errstate(invalid="ignore"):  # 0 / 0
            mean = (examples @ np.where(is_finite, values, 0)) / (examples @ is_finite)
        means[name] = mean.tolist()
        lacking = [
            report.site
            for report in reports
            if not np.isfinite(report.metrics.get(name, np.nan)).all()
        ]
        if new := [site for site in lacking if log.is_new(f"{task} {name!r} at {site!r}")]:
            log.warn_once(
                f"No finite {name!r} in the {task} metrics of {naming(new)}. The mean is over the "
                "sites that have one."
            )
    return means
