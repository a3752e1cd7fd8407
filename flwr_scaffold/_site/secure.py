"""A site's round under secure aggregation, where the server cannot repair it.

The site cannot know whether its last part was counted. So it keeps u_i = w_i·c_i from before
and after that round, each under the id of its sum, and the instruction names the one that counts.
"""

import json
from typing import Any

import numpy as np

from .._core import contribution
from .._core.algorithm import (
    Arrays,
    NDArray,
    control_dtype,
    next_ages,
    squared_norm,
    too_old,
    untrained_part,
)
from .._core.errors import ScaffoldError, logger
from .._core.messages import HEAVIEST, LIGHTEST, SecureInstruction
from .._core.storage import fingerprint
from .state import Store
from .training import Correction, LocalResult

_SLOTS = "sum-a", "sum-b"
_NOTHING: dict[str, Any] = {"weight": 0.0, "norm": 0.0, "trained": []}


class SecureRound:
    """One instruction at a site: `correction` for the local steps, then its `part` in the sum."""

    def __init__(
        self, instruction: SecureInstruction, store: Store, *, send_raw_gradients: bool
    ) -> None:
        self._instruction, self._store = instruction, store
        self._counted, self._metadata, self._free_slot = _find(store, instruction.version)
        if self._metadata is _NOTHING and instruction.controls and not instruction.afresh:
            raise ScaffoldError(contribution.LOST_CONTROL)
        x, weight = instruction.model, self._metadata["weight"]
        self.correction = Correction(
            model=x,
            global_control=instruction.global_control,
            control={
                name: np.asarray(self._counted[name] / weight).astype(control_dtype(x[name]))
                for name in self._metadata["trained"]
            },
            enabled=instruction.controls,
            guard=instruction.guard,
            refuses_noise=instruction.controls and not send_raw_gradients,
            last_returned=self._metadata.get("returned", {}),
        )

    def part(self, training: LocalResult, metrics: dict[str, Any]) -> tuple[NDArray, str]:
        """Store the new u_i. Return the site's vector, and the names of the metrics in it."""
        instruction, x = self._instruction, self._instruction.model
        examples = _examples(metrics, instruction.weight_key)
        weight = 1.0 if instruction.uniform else examples
        before, metadata = ({}, _NOTHING) if instruction.afresh else (self._counted, self._metadata)
        ends, gradient = (
            _untied(each, training) for each in (training.end, training.mean_gradient)
        )
        changed = ends | training.buffers
        _refuse_resized(training.buffers, x)
        rests = self._rests(gradient)

        arrays, after = {}, {}
        for key, shape in contribution.shapes_of(x, instruction.controls).items():
            kind, name = key.split("/", 1)
            if kind == "move":
                change = (
                    changed[name].astype(float) - x[name] if name in changed else np.zeros(shape)
                )
                arrays[key] = weight * change
            else:  # the site keeps what the sum will count, so that c stays exact (L5)
                new = weight * gradient[name].astype(float) if name in gradient else np.zeros(shape)
                if name in rests:
                    new = self._counted[name] * (weight / self._metadata["weight"])
                arrays[key] = contribution.rounded(
                    new - before.get(name, 0), key, instruction.ranges
                )
                after[name] = np.asarray(before.get(name, 0) + arrays[key])

        norm = squared_norm(after.values()) / weight
        figures = {
            "weight": weight,
            "examples": examples,
            "weight change": weight - metadata["weight"],
            "norm change": norm - metadata["norm"],
            "drift": squared_norm(arrays[f"move/{name}"] for name in ends) / weight,
            "guard_factor": weight * (training.guard_factor or 0.0),
            "guarded": weight * (training.guard_factor is not None),
            "adaptive": weight * training.adaptive,
        }
        numbers = _summable(metrics, instruction.weight_key)
        part = contribution.Contribution(
            arrays=arrays,
            figures=figures,
            trained={name: float(name in ends or name in rests) for name in x},
            metrics=[examples * value for each in numbers.values() for value in each.flat],
            peaks={key: float(np.abs(array).max(initial=0)) for key, array in arrays.items()},
        )
        for notice in self.correction.notices:  # the server gets none of them
            if notice not in self._metadata.get("told", []):
                logger.warning("Site %r: %s", self._store.site, notice)
        vector = contribution.encode(part, instruction.ranges)
        if instruction.controls:
            kept = {
                "id": instruction.request_id,
                "weight": weight,
                "norm": norm,
                "trained": [*gradient, *rests],
                "rests": rests,
                "told": self.correction.notices,
                "returned": training.returned_samples(),
            }
            self._store.write(self._free_slot, {"control": after}, json.dumps(kept))
        return vector, json.dumps([(name, each.shape) for name, each in numbers.items()])

    def _rests(self, trained: Arrays) -> dict[str, tuple[int, str]]:
        """The arrays that keep their control untrained, each with its age and a fingerprint of c.

        No server can say who has trained an array, but c then changes.
        """
        mean, before = self._instruction.global_control, self._metadata.get("rests", {})
        ages = {name: age for name, (age, _) in before.items()}
        rests = untrained_part(self.correction.control, trained, too_old(ages))
        now = {name: fingerprint(mean[name]) if name in mean else "" for name in rests}
        changed = {name for name, (_, was) in before.items() if was != now.get(name)}
        return {name: (age, now[name]) for name, age in next_ages(ages, rests, changed).items()}


def _refuse_resized(buffers: Arrays, model: Arrays) -> None:
    for name, buffer in buffers.items():
        if buffer.shape != model[name].shape:
            raise ScaffoldError(
                f"Training has changed the shape of {name!r}, for which a secure sum has no room. "
                "Pass one batch through the model before you give it to the strategy."
            )


def _find(store: Store, version: str) -> tuple[Arrays, dict[str, Any], str]:
    """The u_i under an id with its metadata, and the slot that does not hold it."""
    for slot, other in _SLOTS, _SLOTS[::-1]:
        try:
            stored = store.read(slot)
        except ScaffoldError:  # damaged, which is as good as lost
            continue
        if stored and (metadata := json.loads(stored[1]))["id"] == version:
            return stored[0]["control"], metadata, other
    return {}, _NOTHING, _SLOTS[0]


def _untied(arrays: Arrays, training: LocalResult) -> Arrays:
    """The arrays with a copy under each tied name, so that tied arrays stay equal in the sum."""
    return arrays | {
        name: arrays[first] for name, first in training.ties.items() if first in arrays
    }


def _examples(metrics: dict[str, Any], key: str) -> float:
    if not (isinstance(metrics.get(key), int | float) and LIGHTEST <= metrics[key] <= HEAVIEST):
        raise ScaffoldError(
            f"The handler's metrics must hold {key!r}, from {LIGHTEST:g} to {HEAVIEST:g}."
        )
    return float(metrics[key])


def _summable(metrics: dict[str, Any], weight_key: str) -> Arrays:
    """The metrics that can go into the sum, as arrays."""
    numbers = {
        name: np.array(metrics[name], float) for name in sorted(metrics) if name != weight_key
    }
    if sum(each.size for each in numbers.values()) > contribution.MOST_METRICS:
        raise ScaffoldError(
            f"A secure sum has room for {contribution.MOST_METRICS} numbers of metrics. "
            "Report fewer."
        )
    # The server warns of a metric that some site has left out.
    return {name: each for name, each in numbers.items() if (np.abs(each) < 1e15).all()}
