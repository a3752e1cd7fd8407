"""SCAFFOLD with Option II controls, transcribed from the paper. It shares no code with ours."""

import numpy as np


def scaffold(x, gradient, weights, cohorts, steps, rate, global_rate=1.0, warm_start=True):
    """Yield x, c and the c_i after each round. `gradient(i, y, k)` is a draw; k=None is exact."""
    weights = np.array(weights) / sum(weights)
    controls = [gradient(i, x, None) * warm_start for i in range(len(weights))]
    c = sum(weight * control for weight, control in zip(weights, controls, strict=True))
    for cohort in cohorts:
        dx, dc = 0, 0
        for i in cohort:
            y = x
            for k in range(steps):
                y = y - rate * (gradient(i, y, k) - controls[i] + c)
            new_control = controls[i] - c + (x - y) / (steps * rate)
            dx += weights[i] / weights[cohort].sum() * (y - x)
            dc += weights[i] * (new_control - controls[i])
            controls[i] = new_control
        x, c = x + global_rate * dx, c + dc
        yield x, c, list(controls)


def from_first_rounds(x, gradient, weights, cohorts, steps, rate):
    """Yield x after each round, where a site's first round is uncorrected and gives its control."""
    weights, controls = np.array(weights, float), {}
    for cohort in cohorts:
        known = list(controls)
        c = np.average([controls[i] for i in known], 0, weights[known]) if known else 0
        ends = []
        for i in cohort:
            y, own = x, controls.get(i, c)
            for k in range(steps):
                y = y - rate * (gradient(i, y, k) - own + c)
            controls[i] = own - c + (x - y) / (steps * rate)
            ends.append(y)
        x = np.average(ends, 0, weights[cohort])
        yield x
