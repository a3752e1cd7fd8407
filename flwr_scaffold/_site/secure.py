"""A site's round under secure aggregation, where the server cannot repair its control.

The site cannot know whether its last contribution was counted. So it keeps w_i·c_i from before and
after that round, each under the id of its sum, and the instruction names the one that counts.
"""

import json
from contextlib import suppress
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from .._core import algorithm, contribution
from .._core.algorithm import Arrays, NDArray, control_dtype, squared_norm
from .._core.errors import ScaffoldError, logger
from .._core.messages import HEAVIEST, LIGHTEST, SecureInstruction
from .._core.storage import fingerprint
from .round import SiteOptions
from .state import Store
from .training import Correction, LocalResult

_SLOTS = "sum-a", "sum-b"

Untrained = dict[str, tuple[int, str]]  # by array: its control's age, and a fingerprint of its c


class _Metadata(BaseModel):
    """What is stored beside one w_i·c_i. The defaults are those of a site that has none."""

    id: str = ""  # of the sum
    weight: float = 0.0  # w_i
    norm: float = 0.0  # w_i·‖c_i‖²
    trained: list[str] = []  # the arrays that have a control, in the order of their training
    untrained: Untrained = Field(default={}, alias="rests")  # those whose control is older
    told: list[str] = []  # the warnings that the site has logged
    returned: dict[str, list[float]] = {}  # a few of the weights that it returned


class SecureRound:
    """One instruction at a site: the `correction` for its local steps, and then `contribute`."""

    def __init__(self, instruction: SecureInstruction, store: Store, options: SiteOptions) -> None:
        self._instruction, self._store = instruction, store
        self._counted, self._last, self._free_slot = _find(store, instruction.version)
        if not self._last.id and instruction.controls and not instruction.afresh:
            raise ScaffoldError(contribution.LOST_CONTROL)
        x, weight = instruction.model, self._last.weight
        self.correction = Correction(
            model=x,
            global_control=instruction.global_control,
            control={
                name: np.asarray(self._counted[name] / weight).astype(control_dtype(x[name]))
                for name in self._last.trained
            },
            enabled=instruction.controls,
            guard=instruction.guard,
            refuses_noise=instruction.controls and not options.send_raw_gradients,
            last_returned=self._last.returned,
        )

    def contribute(self, training: LocalResult, metrics: dict[str, Any]) -> tuple[NDArray, str]:
        """Store the new w_i·c_i. Return the site's vector, and the names of the metrics in it."""
        instruction, x = self._instruction, self._instruction.model
        examples, numbers = _read_metrics(metrics, instruction.weight_key)
        weight = 1.0 if instruction.uniform else examples
        before, last = ({}, _Metadata()) if instruction.afresh else (self._counted, self._last)
        ends, gradient = _untied(training.end, training), _untied(training.mean_gradient, training)
        changed, untrained = ends | training.buffers, self._untrained(gradient)
        if resized := [name for name, array in changed.items() if array.shape != x[name].shape]:
            raise ScaffoldError(
                f"Training has changed the shape of {resized[0]!r}, for which a secure sum has no "
                "room. Pass one batch through the model before you give it to the strategy."
            )

        arrays, after = {}, {}
        for key, shape in contribution.shapes_of(x, instruction.controls).items():
            kind, name = key.split("/", 1)
            if kind == "move":
                arrays[key] = weight * (changed.get(name, x[name]).astype(float) - x[name])
                continue
            new = weight * gradient[name].astype(float) if name in gradient else np.zeros(shape)
            if name in untrained:
                new = self._counted[name] * (weight / self._last.weight)
            # The site keeps what the sum will count, so that c stays exact (L5).
            arrays[key] = contribution.rounded(new - before.get(name, 0), key, instruction.ranges)
            after[name] = np.asarray(before.get(name, 0) + arrays[key])

        norm = squared_norm(after.values()) / weight
        figures = {
            "weight": weight,
            "examples": examples,
            "weight change": weight - last.weight,
            "norm change": norm - last.norm,
            "drift": squared_norm(arrays[f"move/{name}"] for name in ends) / weight,
            "guard_factor": weight * (training.guard_factor or 0.0),
            "guarded": weight * (training.guard_factor is not None),
            "adaptive": weight * training.adaptive,
        }
        contributed = contribution.Contribution(
            arrays=arrays,
            figures=figures,
            trained={name: float(name in ends or name in untrained) for name in x},
            metrics=[examples * value for metric in numbers.values() for value in metric.flat],
            peaks={key: float(np.abs(array).max(initial=0)) for key, array in arrays.items()},
        )
        for warning in self.correction.warnings:  # a sum cannot carry them to the server's log
            if warning not in self._last.told:
                logger.warning("Site %r: %s", self._store.site, warning)
        vector = contribution.encode(contributed, instruction.ranges)
        if instruction.controls:
            metadata = _Metadata(
                id=instruction.request_id,
                weight=weight,
                norm=norm,
                trained=[*gradient, *untrained],
                rests=untrained,
                told=self.correction.warnings,
                returned=training.returned_samples(),
            ).model_dump_json(by_alias=True)
            self._store.write(self._free_slot, {"control": after}, metadata)
        return vector, json.dumps([(name, metric.shape) for name, metric in numbers.items()])

    def _untrained(self, trained: Arrays) -> Untrained:
        """The arrays that keep their control, although the site did not train them this time.

        The server cannot say whether other sites have trained an array. A change in its c shows it.
        """
        c, before = self._instruction.global_control, self._last.untrained
        ages = {name: age for name, (age, _) in before.items()}
        names = algorithm.untrained_part(self.correction.control, trained, algorithm.too_old(ages))
        now = {name: fingerprint(c[name]) if name in c else "" for name in names}
        changed = {name for name, (_, was) in before.items() if was != now.get(name)}
        return {k: (age, now[k]) for k, age in algorithm.next_ages(ages, names, changed).items()}


def _find(store: Store, sum_id: str) -> tuple[Arrays, _Metadata, str]:
    """The w_i·c_i that this sum counted, its metadata, and the slot that does not hold it."""
    for slot, other in _SLOTS, _SLOTS[::-1]:
        with suppress(ScaffoldError):  # a damaged one is as good as lost
            stored = store.read(slot)
            if stored and (metadata := _Metadata.model_validate_json(stored[1])).id == sum_id:
                return stored[0]["control"], metadata, other
    return {}, _Metadata(), _SLOTS[0]


def _untied(arrays: Arrays, training: LocalResult) -> Arrays:
    """The arrays with a copy under each tied name, so that tied arrays stay equal in the sum."""
    return arrays | {k: arrays[first] for k, first in training.ties.items() if first in arrays}


def _read_metrics(metrics: dict[str, Any], weight_key: str) -> tuple[float, Arrays]:
    """The site's number of examples, and its other metrics that can go into the sum."""
    examples = metrics.get(weight_key)
    if not (isinstance(examples, int | float) and LIGHTEST <= examples <= HEAVIEST):
        raise ScaffoldError(
            f"The handler's metrics must hold {weight_key!r}, from {LIGHTEST:g} to {HEAVIEST:g}."
        )
    numbers = {
        name: np.array(metrics[name], float) for name in sorted(metrics.keys() - {weight_key})
    }
    if sum(metric.size for metric in numbers.values()) > (most := contribution.MOST_METRICS):
        raise ScaffoldError(f"A secure sum has room for {most} numbers of metrics. Report fewer.")
    # The server warns of a metric that some site has left out.
    return float(examples), {k: v for k, v in numbers.items() if (np.abs(v) < 1e15).all()}
