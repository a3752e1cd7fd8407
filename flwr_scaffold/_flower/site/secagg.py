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

VectorAndReply = tuple[NDArray, SecureReply]  # a site's vector, and what it says in the clear
Train = Callable[[Message], VectorAndReply]


class NothingToTrainError(Exception):
    """Raised by `train`, and caught outside Flower's mod: the site skips this sum."""


def answer_stage(message: Message, context: Context, train: Train) -> Message:
    """Answer one of SecAgg+'s four stages. `train` runs only in the one that collects vectors."""
    if compatibility.threshold_in(message.content, FEWEST_SITES) < FEWEST_SITES:
        raise ScaffoldError(f"This site joins no sum of fewer than {FEWEST_SITES} sites.")

    class Contributor(NumPyClient):
        """The client that Flower's mod asks for."""

        def fit(
            self, parameters: NDArrays, config: dict[str, Scalar]
        ) -> tuple[NDArrays, int, dict[str, Scalar]]:
            vector, reply = train(compatibility.without_stage(message))
            # Blocks keep Flower's copies small. Only the vector is masked, and not the reply.
            return blocks(vector), 1, {packets.HEADER: reply.model_dump_json()}

    def client_fn(context: Context) -> Client:
        return Contributor().to_client()

    try:
        return ClientApp(client_fn, mods=[secaggplus_mod])(message, context)
    except NothingToTrainError:  # not raised on, as a simulation would then drop Context.state
        return Message(Error(0, NOTHING_TO_TRAIN), reply_to=message)
