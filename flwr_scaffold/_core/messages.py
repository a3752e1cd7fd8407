"""What the server and a site say to each other."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, SkipValidation

from .algorithm import Arrays
from .storage import digest, flatten

# Arrays travel beside the JSON header, as do the things that Flower has a place for.
Payload = Annotated[Arrays, SkipValidation, Field(exclude=True, repr=False)]


class Packet(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
    GROUPS: ClassVar[tuple[str, ...]]

    ticket: str  # a reply echoes it, which tells the answer from a late or repeated one


class Layout(BaseModel, frozen=True):
    """The part that each of the model's arrays plays."""

    roles: dict[str, Literal["trained", "buffer", "frozen", "tied"]]  # in the server's order
    ties: dict[str, str]  # a tied name → the name that its values travel under

    def select(self, arrays: Arrays, *roles: str) -> Arrays:
        return {name: arrays[name] for name, role in self.roles.items() if role in roles}


class Instruction(Packet):
    GROUPS = ("model", "frozen", "global_control", "control")

    task: Literal["enrol", "train"]
    round: int
    warm_start: bool = False
    guard: bool = False
    version: str = ""  # digest of the c_i in the ledger
    fingerprints: dict[str, str] = {}  # of the frozen arrays, which stay at home

    model: Payload = {}  # x
    frozen: Payload = {}  # only for a site whose own frozen arrays differ
    global_control: Payload = {}  # c
    control: Payload = {}  # the ledger's c_i, only for a site that may be out of step


class Reply(Packet):
    GROUPS = ("delta", "moves", "buffers")

    site: str = Field(min_length=1)
    version: str  # digest of the new c_i
    kept: bool  # the site has stored it
    num_examples: Annotated[Any, Field(exclude=True)] = None
    metrics: Annotated[dict[str, Any], SkipValidation, Field(exclude=True)] = {}
    delta: Payload = {}  # Δc_i

    # On enrolment
    layout: Layout | None = None
    needs_frozen: bool = False

    # After training
    source: Literal["own", "ledger", "global"] = "own"  # what the site took for its c_i
    spans: dict[str, float] = {}  # Kη, for each parameter whose y − x follows from the controls
    gate: float = Field(default=1.0, ge=0, le=1)
    lag: float | None = Field(default=None, ge=0)
    seal: str = ""
    moves: Payload = {}  # y − x, for the other parameters
    buffers: Payload = {}  # those that changed

    def compute_seal(self) -> str:
        """Shows that the arrays are as the site made them. `version` does that for the delta."""
        return digest(flatten({"moves": self.moves, "buffers": self.buffers}))


def is_positional(names: list[str]) -> bool:
    """Whether these are the stand-ins that Flower gives to arrays that have lost their names."""
    return names == [str(index) for index in range(len(names))]
