"""The arguments that both strategies share, checked."""

from collections.abc import Callable
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    Field,
    NonNegativeInt,
    PositiveInt,
    StrictBool,
    field_validator,
    model_validator,
)

from .._core.codec import Bits
from .._core.messages import Init


class Settings(BaseModel, frozen=True, title="SCAFFOLD's arguments"):
    """The one list of our arguments, with their defaults. `Scaffold` says what each one means."""

    server_learning_rate: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    server_momentum: Annotated[float, Field(ge=0, lt=1)] | Literal["auto"] | None = None
    server_optimizer: Literal["sgd", "spectral", "adam"] | None = None
    average: StrictBool | None = None
    controls: StrictBool = True
    weighting: Literal["examples", "uniform"] = "examples"
    init: Init = "gradient"
    guard: StrictBool | Literal["auto"] = "auto"
    quorum: Annotated[float, Field(gt=0, le=1)] = 1.0
    outlier_limit: Annotated[float, Field(gt=1, allow_inf_nan=False, strict=True)] | None = None
    bits: Bits = None
    secure_aggregation: StrictBool = False
    seed: NonNegativeInt | None = None
    bind_nodes: StrictBool = False
    retire_after: PositiveInt | None = None
    state_dir: Path | None = None

    @property
    def names_a_step(self) -> bool:
        """Whether the user has said which step the server is to take."""
        has_fixed_momentum = self.server_momentum not in (None, "auto")
        return bool(self.server_optimizer or self.server_learning_rate or has_fixed_momentum)

    @field_validator("state_dir", mode="before")
    @classmethod
    def _not_empty(cls, folder: object) -> object:
        if folder == "":
            raise ValueError("name a folder, or pass None to keep no checkpoint")
        return folder

    @field_validator("quorum", mode="before")
    @classmethod
    def _not_a_switch(cls, quorum: object) -> object:
        if isinstance(quorum, bool):
            raise ValueError("give the share of a round's sites to wait for, such as 0.75")
        return quorum

    @model_validator(mode="after")
    def _compatible(self) -> Self:
        if self.server_momentum and self.server_optimizer == "adam":
            raise ValueError('server_optimizer="adam" has its own momentum: drop server_momentum')
        if self.bits and self.secure_aggregation:
            raise ValueError("masked values cannot be compressed: drop bits or secure_aggregation")
        if self.outlier_limit and self.secure_aggregation:
            raise ValueError(
                "a secure sum hides each reply's size: drop outlier_limit or secure_aggregation"
            )
        if self.quorum < 1 and self.secure_aggregation:
            raise ValueError(
                "a masked reply has a meaning only in its own round's sum, so it cannot be "
                "counted late: drop quorum or secure_aggregation"
            )
        return self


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
