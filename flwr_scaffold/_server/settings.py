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
from .._core.direction import direction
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
    monitor: str | None = None
    mode: Literal["min", "max", "auto"] = "auto"
    patience: Annotated[int, Field(gt=0, strict=True)] | None = None

    @property
    def better(self) -> Literal["min", "max"] | None:
        """The direction in which the monitored metric is better."""
        return direction(self.monitor or "") if self.mode == "auto" else self.mode

    @property
    def names_a_step(self) -> bool:
        """Whether the user has said which step the server is to take."""
        has_fixed_momentum = self.server_momentum not in (None, "auto")
        return bool(self.server_optimizer or self.server_learning_rate or has_fixed_momentum)

    @property
    def asks_for_no_smoothing(self) -> bool:
        """Whether the user has asked for neither momentum nor the average."""
        return not (self.server_momentum or self.average)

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

    @model_validator(mode="after")
    def _can_monitor(self) -> Self:
        if self.monitor is None:
            if self.patience or self.mode != "auto":
                raise ValueError('patience and mode need a metric, such as monitor="central/loss"')
        elif not self.monitor.startswith(("central/", "federated/", "train/", "scaffold/")):
            raise ValueError(
                "monitor must name a metric as on_round gets it, such as "
                '"central/accuracy", "federated/loss" or "train/loss"'
            )
        elif not self.better:
            raise ValueError(f'say how {self.monitor!r} is better: give mode="min" or mode="max"')
        elif self.quorum < 1 and not self.monitor.startswith("central/"):
            raise ValueError(
                "under a quorum the sites' metrics leave the slow sites out: monitor a metric of "
                'evaluate_fn, such as "central/loss", or drop quorum'
            )
        return self


def check_sampling(strategy: object, train: str, nodes: str) -> None:
    """Check FedAvg's sampling arguments, given its API's words. Flower takes them on trust."""

    def require(name: str, valid: Callable[[Any], bool], wanted: str) -> None:
        value = getattr(strategy, name)
        if not (isinstance(value, Real) and valid(value)):
            raise ValueError(f"{name} must be {wanted}, not {value!r}.")

    for phase in train, "evaluate":
        require(f"fraction_{phase}", lambda value: 0 <= value <= 1, "from 0 to 1")
    for phase in train, "evaluate", "available":
        require(
            f"min_{phase}_{nodes}",
            lambda value: isinstance(value, Integral) and int(value) >= 0,
            "a whole number, 0 or more",
        )
