"""One exact sum of whole numbers through Flower's SecAgg+.

SecAgg+ exists for the NumPyClient API, and gives a weighted mean of clipped values. With weights
of 1 and a clipping range of half the quantisation range, whole numbers pass through it unchanged.
"""

from collections.abc import Callable, Iterable
from typing import Any, cast

import numpy as np
from flwr.app import Message
from flwr.common import FitIns, FitRes, Parameters, Scalar
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg
from flwr.serverapp import Grid

from ..._core.algorithm import NDArray
from ..._core.contribution import DIGIT, MOST_SITES
from ..._core.messages import SecureReply
from ..._server.rounds.link import Failure, Instructions, SecureSum
from ..wire import compatibility, packets
from .grid_link import GridLink, failure_in


class SecureGridLink(GridLink):
    """A round's link over a ``Grid``, which can also take a secure sum."""

    def secure_sum(
        self, instructions: Instructions, *, threshold: int, may_unmask: Callable[[set[int]], bool]
    ) -> SecureSum:
        messages = self.encode(instructions)
        contents = {message.metadata.dst_node_id: message.content for message in messages}
        # Undo `encode`'s count, since `_RecordingGrid` counts these bytes when it sends them.
        self.traffic.sent -= sum(map(packets.size, contents.values()))
        result = SecureSum()
        workflow = compatibility.Workflow(
            contents,
            # If a site's values did not fit, nothing is unmasked, and the sum is taken again.
            lambda nodes: not result.is_out_of_range and may_unmask(nodes),
            num_shares=1.0,  # a fraction: all sites hold a share of each site's keys
            reconstruction_threshold=threshold,
            max_weight=1.0,
            clipping_range=float(DIGIT),
            quantization_range=2 * DIGIT,
            modulus_range=2 * DIGIT * (MOST_SITES + 1),
        )
        strategy = _OneSum(compatibility.proxies(self.grid, contents), result)
        try:
            workflow(
                cast(Grid, _RecordingGrid(self, result)), compatibility.workflow_context(strategy)
            )
        except (IndexError, KeyError, TypeError, ValueError) as error:
            result.why_not = f"A reply is malformed ({error!r}). Remove any mod that changes them."
        result.total = strategy.total()
        for node in result.replies:  # a site that sent its vector counts, even if it then left
            result.drop_outs.pop(node, None)
        return result


class _RecordingGrid:
    """As much of a Grid as the workflow uses, which also notes who drops out and why."""

    def __init__(self, link: GridLink, result: SecureSum) -> None:
        self._link, self._result = link, result

    def send_and_receive(self, messages: list[Message], timeout: float | None) -> list[Message]:
        link, drop_outs = self._link, self._result.drop_outs
        link.traffic.sent += sum(packets.size(message.content) for message in messages)
        replies, running_sum = {}, compatibility.RunningSum()
        for reply in link.send(messages, "train"):
            if (node := link.sender(reply)) in replies:
                continue
            replies[node] = reply
            if not reply.has_error():
                link.traffic.received += packets.size(reply.content)
                running_sum.take_from(reply.content)
        running_sum.give_back()
        for node in (message.metadata.dst_node_id for message in messages):
            if node not in replies:
                drop_outs[node] = Failure("No reply came in time.")
            elif replies[node].has_error():
                drop_outs[node] = failure_in(replies.pop(node))
        return list(replies.values())


class _OneSum(FedAvg):
    """The strategy that the workflow asks for: it names the sites, and takes the total."""

    def __init__(self, proxies: Iterable[ClientProxy], result: SecureSum) -> None:
        super().__init__()
        self._proxies, self._result = proxies, result
        self._means: list[bytes] = []

    def configure_fit(self, *_: Any, **__: Any) -> list[tuple[ClientProxy, FitIns]]:
        return [(proxy, FitIns(Parameters([], packets.NPY), {})) for proxy in self._proxies]

    def aggregate_fit(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: Any
    ) -> tuple[None, dict[str, Scalar]]:
        self._result.replies = {
            proxy.node_id: SecureReply.model_validate_json(str(result.metrics[packets.HEADER]))
            for proxy, result in results
        }
        self._means = results[0][1].parameters.tensors
        return None, {}

    def total(self) -> NDArray | None:
        """The sum, if there is one. To spare memory, call it after the workflow has returned."""
        if not self._means:
            return None
        total = np.concatenate(list(map(packets.view, self._means)))
        self._means.clear()
        total *= len(self._result.replies)
        np.rint(total, out=total)
        return total
