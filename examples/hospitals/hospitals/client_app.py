"""A hospital. It decides whether to aggregate securely in its own node config."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

app = ClientApp()


@app.train()
def train(msg: Message, context: Context) -> Message:
    # Simulated nodes have no config of their own. Each message starts a process, so only the
    # half that is used is imported: the secure one needs no torch.
    if context.node_config.get("secure", context.run_config["secure"]):
        from .secure import app as site
    else:
        from .plain import app as site
    return site(msg, context)
