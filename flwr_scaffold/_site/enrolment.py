"""A site's answer when it is asked to enrol."""

from .._core import codec
from .._core.algorithm import Arrays, zero_control
from .._core.errors import ScaffoldError
from .._core.layout import Layout
from .._core.messages import EnrolInstruction, EnrolReply
from .._core.storage import digest
from .round import SiteOptions
from .state import AnchorSummary, Store, load_state, save_state


def check_mode(*, server: bool, site: bool) -> None:
    """Raise unless both sides aggregate securely, or neither does."""
    if server and not site:
        raise ScaffoldError(
            "The server aggregates securely, and this site does not. Give its ClientApp "
            "mods=[ScaffoldMod(secure_aggregation=True)], around a plain FedAvg handler."
        )
    if site and not server:
        raise ScaffoldError(
            "This site takes part under secure aggregation only. Use the strategy "
            "flwr_scaffold.serverapp.Scaffold(secure_aggregation=True)."
        )


def without_control(
    instruction: EnrolInstruction, store: Store, layout: Layout | None, whole_model: bool
) -> EnrolReply:
    """A reply that says which site this is, and which control it holds, if any."""
    state = load_state(store)
    # A resume is a new run to Flower, so the counted control may be in an earlier run's folder.
    # And if the site's last reply was lost, the counted one is the one before its latest.
    states = filter(None, [state, *map(load_state, store.before_resumes(instruction.run_id))])
    return EnrolReply(
        request_id=instruction.request_id,
        site=store.site,
        version=digest(state.control) if state else "",
        held_versions=[v for old in states for v in (digest(old.control), old._metadata.previous)],
        stored=True,
        layout=layout,
        whole_model=whole_model,
    )


def add_control(
    reply: EnrolReply,
    instruction: EnrolInstruction,
    store: Store,
    options: SiteOptions,
    start: Arrays,
    gradient: Arrays,
    steps: int,
) -> None:
    """Give the reply a first control: the gradient at `start`, or zeros if that is empty."""
    reply.delta = codec.encode(gradient, instruction.bits, f"{instruction.seed}/{store.site}")
    control = codec.decode(reply.delta, instruction.bits, start) or zero_control(start)
    reply.stored = False
    if not reply.version:  # a site that has state keeps its control and its anchors (L4)
        if trace := options.new_trace(store, start, steps):
            trace.mark_start(start, control)
        anchors = AnchorSummary(start if options.anchors != "off" else {})
        reply.stored = save_state(store, control, anchors, trace, round=0, steps=steps)
    reply.init, reply.version = instruction.init, digest(control)
