"""Checking a site's control against the true gradients at its anchors."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .._core.algorithm import Arrays, squared_norm
from .state import SiteState


@dataclass(frozen=True)
class Audit:
    """How well a control tracks the site's gradient. ``str()`` puts it in words."""

    steps: int  # K
    control_norm: float  # ‖c_i‖, the scale for the next two
    mean_error: float  # ‖c_i − (1/K) Σ γ_k‖: rounding only, by L1
    displacement_gap: float | None  # ‖c_i − Option II's formula‖, after plain SGD
    squared_residual: float  # ‖e_i‖² = ‖c_i − (1/K) Σ ∇f_i(α_k)‖²
    noise_bound: float  # σ²/K, with σ² estimated as (1/K) Σ‖γ_k − ∇f_i(α_k)‖²
    rounding: float = 0.0  # how much of `mean_error` the strategy's `bits` can account for

    def __str__(self) -> str:
        gap = self.displacement_gap
        allowed = f" (rounding to `bits` allows {self.rounding:.1e})" if self.rounding else ""
        return (
            f"Control of norm {self.control_norm:.3g}, from {self.steps} steps\n"
            f"  distance from the mean of its draws:      {self.mean_error:.1e}{allowed}\n"
            "  distance from the displacement formula:   "
            f"{'applies after plain SGD only' if gap is None else f'{gap:.1e}'}\n"
            f"  squared residual: {self.squared_residual:.3g}, "
            f"beside an estimated σ²/K of {self.noise_bound:.3g}\n"
            "The lemma bounds the residual's expectation: one value above σ²/K is no failure."
        )


def audit(state: SiteState, full_gradient: Callable[[Arrays], Arrays]) -> Audit:
    """Compare a control with its draws, and with `full_gradient` at each of its anchors."""
    off_draws = {name: array.astype(np.float64) for name, array in state.control.items()}
    residual = {name: array.copy() for name, array in off_draws.items()}
    noise = 0.0
    for anchor, draw in state.anchors_and_draws():
        gradient = full_gradient(anchor)
        noise += squared_norm(draw[name] - gradient[name] for name in draw)
        for name in draw:
            off_draws[name] -= draw[name].astype(np.float64) / state.steps
            residual[name] -= gradient[name].astype(np.float64) / state.steps
    return Audit(
        steps=state.steps,
        control_norm=math.sqrt(squared_norm(state.control.values())),
        mean_error=math.sqrt(squared_norm(off_draws.values())),
        displacement_gap=state.displacement_gap,
        squared_residual=squared_norm(residual.values()),
        noise_bound=noise / state.steps**2,
        rounding=state.rounding,
    )
