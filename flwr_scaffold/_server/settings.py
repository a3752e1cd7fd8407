"""The arguments that both strategies share, checked."""

from collections.abc import Callable
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, StrictBool, field_validator

Weighting = Literal["examples", "uniform"]
Init = Literal["gradient", "zeros"]


class Settings(BaseModel, frozen=True, title="SCAFFOLD's arguments"):
    server_learning_rate: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    weighting: Weighting
    init: Init
    guard: StrictBool
    seed: NonNegativeInt | None
    bind_nodes: StrictBool
    retire_after: PositiveInt | None
    state_dir: Path | None

    @field_validator("state_dir", mode="before")
    @classmethod
    def _not_empty(cls, folder: object) -> object:
        if folder == "":
            raise ValueError("name a folder, or pass None to keep no checkpoint")
        return folder


def check_sampling(strategy: object, train: str, nodes: str) -> None:
    """Check FedAvg's sampling arguments, given its API's words. Flower takes them on trust."""

    def require(name: str, valid: Callable[[Any], bool], wanted: str) -> None:
        value = getattr(strategy, name)
        if not (isinstance(value, Real) and valid(value)):
            raise ValueError(f"{name} must be {wanted}, not {value!r}.")

    require(f"fraction_{train}", lambda value: 0 < value <= 1, "above 0 and at most 1")
    require("fraction_evaluate", lambda value: 0 <= value <= 1, "from 0 to 1")
    for phase in train, "evaluate", "available":
        require(
            f"min_{phase}_{nodes}",
            lambda value: isinstance(value, Integral) and int(value) >= 0,
            "a whole number, 0 or more",
        )
