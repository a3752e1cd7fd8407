"""A site's answer when it is asked to enrol."""

from .._core import codec
from .._core.algorithm import Arrays, zero_control
from .._core.errors import ScaffoldError
from .._core.layout import Layout
from .._core.messages import EnrolInstruction, EnrolReply
from .._core.storage import digest
from .round import start_trace
from .state import AnchorSummary, SiteState, Store, load_state, save_state


def check_mode(*, server: bool, site: bool) -> None:
    """Both sides aggregate securely, or neither does."""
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
    instruction: EnrolInstruction, store: Store, layout: Layout | None, *, whole_model: bool
) -> EnrolReply:
    """Say who this is, and which control it holds. A new site gets one from its first round."""
    state = load_state(store)
    return EnrolReply(
        request_id=instruction.request_id,
        site=store.site,
        version=digest(state.control) if state else "",
        previous_version=state._previous if state else "",
        stored=True,
        layout=layout,
        whole_model=whole_model,
    )


def with_control(
    reply: EnrolReply,
    instruction: EnrolInstruction,
    store: Store,
    *,
    start: Arrays,
    gradient: Arrays,
    steps: int,
    anchors: str,
) -> EnrolReply:
    """Add a first control: the gradient at `start`, or zeros if there is none."""
    delta = codec.encode(gradient, instruction.bits, f"{instruction.seed}/{store.site}")
    control = codec.decode(delta, instruction.bits, start) or zero_control(start)
    kept = False
    if not reply.version:  # a site that has state keeps its control and its anchors (L4)
        if trace := start_trace(store, anchors, start, steps, None):
            trace.mark_start(start, control)
        state = SiteState(
            control=control,
            round=0,
            steps=steps,
            _anchors=AnchorSummary({} if anchors == "off" else start),
            _trace=trace,
        )
        kept = save_state(store, state)
    changes = {"init": instruction.init, "delta": delta, "version": digest(control), "stored": kept}
    return reply.model_copy(update=changes)
