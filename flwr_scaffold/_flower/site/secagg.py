"""A site's part in a secure sum, through Flower's own mod for SecAgg+."""

from collections.abc import Callable

from flwr.app import Context, Error, Message
from flwr.client import Client, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import NDArrays, Scalar

from ..._core.algorithm import NDArray, blocks
from ..._core.contribution import FEWEST_SITES, NOTHING_TO_TRAIN
from ..._core.errors import ScaffoldError
from ..._core.messages import SecureReply
from ..wire import compatibility, packets

Part = tuple[NDArray, SecureReply]  # a site's vector, and what it says in the clear


class NothingToTrainError(Exception):
    """Takes a site out of one sum, past Flower's mod."""


def answer_stage(message: Message, context: Context, part: Callable[[Message], Part]) -> Message:
    """A site's answer to one of the four stages. In the third, `part` trains."""
    if compatibility.threshold_in(message.content, FEWEST_SITES) < FEWEST_SITES:
        raise ScaffoldError(f"This site joins no sum of fewer than {FEWEST_SITES} sites.")

    class OnePart(NumPyClient):
        """The client that Flower's mod asks for."""

        def fit(
            self, parameters: NDArrays, config: dict[str, Scalar]
        ) -> tuple[NDArrays, int, dict[str, Scalar]]:
            vector, reply = part(compatibility.without_stage(message))
            # In pieces, Flower's temporaries are small. All but the vector travels in the clear.
            return blocks(vector), 1, {packets.HEADER: reply.model_dump_json()}

    def client_fn(context: Context) -> Client:
        return OnePart().to_client()

    try:
        return ClientApp(client_fn, mods=[secaggplus_mod])(message, context)
    except NothingToTrainError:  # if the site raised, a simulation would drop its Context.state
        return Message(Error(0, NOTHING_TO_TRAIN), reply_to=message)
