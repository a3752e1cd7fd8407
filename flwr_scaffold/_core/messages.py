"""What the server and a site say to each other."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SkipValidation

from .algorithm import Arrays
from .codec import Bits, decode_control
from .layout import Layout
from .storage import digest, flatten

# Fields with exclude=True are not in the JSON header. They travel in Flower's own records.
Payload = Annotated[Arrays, SkipValidation, Field(exclude=True, repr=False)]

Init = Literal["gradient", "zeros"]
# Where a site got the c_i that it trained with. If that is "lost" or "new", it had none.
Source = Literal["own", "ledger", "lost", "new"]

MESSAGE_FORMAT = 5  # the server and its sites must agree on it
LONGEST_SITE_ID = 10_000  # characters
MOST_WARNINGS = 8  # in one reply
# The bounds of a site's weight, within which no weighted sum overflows in float32.
LIGHTEST, HEAVIEST = 1e-6, 1e12


class Packet(BaseModel):
    """The content of one message: a JSON header, and groups of named arrays beside it."""

    model_config = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
    GROUPS: ClassVar[tuple[str, ...]]

    request_id: str  # a reply repeats it, so that a late or duplicate reply is recognised

    def groups(self) -> dict[str, Arrays]:
        return {group: getattr(self, group) for group in self.GROUPS}

    def without_arrays(self) -> Self:
        return self.model_copy(update={group: {} for group in self.GROUPS})


class Instruction(Packet):
    """What the server sends to a site."""

    run_id: str = Field(pattern="^[0-9a-f]{32}$")  # names the run, also after a resume
    round: int
    model: Payload = {}  # x
    bits: Bits = None
    seed: int = 0  # of the rounding to `bits`
    weight_key: str = "num-examples"  # the metric in which the site is to give its weight


class EnrolInstruction(Instruction):
    """Asks a node which site it is, and perhaps for that site's first control."""

    GROUPS = ("model",)

    task: Literal["enrol"] = "enrol"
    init: Init | None  # the first control to give, if any
    names_open: bool  # the server's arrays are only numbered, and may still take the site's names
    secure: bool


class TrainInstruction(Instruction):
    """Asks a site for one round of local steps from x, corrected by c − c_i."""

    GROUPS = ("model", "global_control", "control")

    task: Literal["train"] = "train"
    controls: bool
    guard: bool
    model_digest: str = ""  # y − x means nothing if the site starts from another x
    fingerprints: dict[str, str] = {}  # of the frozen arrays, which are not sent
    version: str = ""  # names the c_i that the server has counted, if it has one
    global_control: Payload = {}  # c, as it travels
    decays: dict[str, float] = {}  # with `bits`, the λ for which c + λx was packed
    forget: list[str] = []  # arrays whose c_i is too old to keep, unless the site trains them
    control: Payload = {}  # the ledger's c_i, only for a site that may not hold it

    def decoded_control(self) -> Arrays:
        """c, unpacked. The server and the site get exactly the same values."""
        return decode_control(self.global_control, self.decays, self.bits, self.model)


class SecureInstruction(TrainInstruction):
    """Asks a site to train, and to put the result into a secure sum.

    Its request id is the id of that sum, and its version the id of the last one to count the site.
    """

    task: Literal["sum"] = "sum"  # type: ignore[assignment]
    afresh: bool  # give the whole w_i·c_i, not its change
    ranges: dict[str, int] | None
    uniform: bool


class OwnStateReport(BaseModel):
    """What a site says of the state that its own handlers keep, so that the server sees a gap."""

    before: int = Field(ge=0)  # the state's counter when the message came
    after: int = Field(ge=0)  # and when the reply left. Every change adds one.
    round: int = Field(ge=0)  # the last round of training that the state had seen
    first_round: int = Field(default=0, ge=0)  # and the first. It changes if the state is lost.
    has_copy: bool  # in the site's folder
    problem: str | None = None  # why the state may not last


class Reply(Packet):
    """What a site sends back."""

    site: str = Field(min_length=1, max_length=LONGEST_SITE_ID)
    version: str = ""  # digest of the new c_i
    stored: bool = False  # the site has stored it
    adaptive: bool = False  # its optimiser is Adam, or scales each weight's step as Adam does
    own_state: OwnStateReport | None = None
    delta: Payload = {}  # Δc_i
    num_examples: Annotated[Any, Field(exclude=True)] = None
    metrics: Annotated[dict[str, Any], SkipValidation, Field(exclude=True)] = {}
    records: Annotated[dict[str, Any], SkipValidation, Field(exclude=True)] = {}  # the handler's


class EnrolReply(Reply):
    """Says which site a node is, which control it holds, and what its model is like."""

    GROUPS = ("delta",)

    init: Init | None = None  # the first control that it gave
    held_versions: list[str] = []  # of the controls that it can show it has held in this run
    layout: Layout | None = None  # none under the mod
    whole_model: bool  # it must be sent the frozen and tied arrays too


class TrainReply(Reply):
    """The result of a site's local steps: Δc_i, and y − x or what gives it."""

    GROUPS = ("delta", "moves", "buffers")

    source: Source
    steps: int = Field(ge=0, le=HEAVIEST)  # K. It is 0 if the site had nothing to train.
    # Kη, for each parameter whose y − x follows from the controls
    step_sums: dict[str, Annotated[float, Field(gt=0)]] = {}
    moves: Payload = {}  # y − x, for the other parameters
    buffers: Payload = {}  # every other array that changed
    ties: dict[str, str] = {}
    guard_factor: float | None = Field(default=None, ge=0, le=1)  # its mean, if the guard was on
    lag: float | None = Field(default=None, ge=0, le=1e100)  # mean ‖α − x‖² over the old anchors
    warnings: list[str] = Field(default=[], max_length=MOST_WARNINGS)  # for the server's log
    infos: list[str] = Field(default=[], max_length=MOST_WARNINGS)  # for that log too
    checksum: str = ""

    @property
    def repaired(self) -> bool:
        """Whether the site did not hold the control that the server had counted."""
        return self.source in ("ledger", "lost")

    def compute_checksum(self) -> str:
        """A digest of the update, to detect a change on the way. `version` covers the delta."""
        metadata = json.dumps([self.step_sums, self.guard_factor, self.ties], sort_keys=True)
        return digest(flatten({"moves": self.moves, "buffers": self.buffers}), metadata)


class SecureReply(BaseModel):
    """What a site says in the clear, beside its masked contribution to a secure sum."""

    metric_names: str  # JSON, with the shape of each
    own_state: OwnStateReport | None = None
