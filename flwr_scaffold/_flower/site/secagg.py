"""A site's contribution to a secure sum, through Flower's own mod for SecAgg+."""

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

Contribution = tuple[NDArray, SecureReply]  # a site's vector, and what it says in the clear
Train = Callable[[Message], Contribution]


class NothingToTrainError(Exception):
    """Raised through Flower's mod, to take the site out of one sum."""


def answer_stage(message: Message, context: Context, train: Train) -> Message:
    """A site's answer to one of the four stages. In the third, `train` gives its contribution."""
    if compatibility.threshold_in(message.content, FEWEST_SITES) < FEWEST_SITES:
        raise ScaffoldError(f"This site joins no sum of fewer than {FEWEST_SITES} sites.")

    class Contributor(NumPyClient):
        """The client that Flower's mod asks for."""

        def fit(
            self, parameters: NDArrays, config: dict[str, Scalar]
        ) -> tuple[NDArrays, int, dict[str, Scalar]]:
            vector, reply = train(compatibility.without_stage(message))
            # In pieces, Flower needs little memory. All but the vector travels in the clear.
            return blocks(vector), 1, {packets.HEADER: reply.model_dump_json()}

    def client_fn(context: Context) -> Client:
        return Contributor().to_client()

    try:
        return ClientApp(client_fn, mods=[secaggplus_mod])(message, context)
    except NothingToTrainError:  # if the site raised, a simulation would drop its Context.state
        return Message(Error(0, NOTHING_TO_TRAIN), reply_to=message)
