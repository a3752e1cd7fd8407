"""`flwr_scaffold.testing`: its faults, and that it fails where Flower's grids do."""

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp

from flwr_scaffold.testing import InProcessGrid

app = ClientApp()


@app.query()
def count(message, context):
    seen = context.state.setdefault("seen", ConfigRecord({"messages": 0}))
    seen["messages"] += 1
    if "raise" in message.content:
        raise OSError("no data")
    if "hoard" in message.content:
        context.state["hoard"] = ArrayRecord([np.zeros(101_000_000, np.uint8)])
    return Message(RecordDict({"seen": seen}), reply_to=message)


def query(grid, site, *wishes):
    content = RecordDict({wish: ConfigRecord() for wish in wishes})
    return Message(content, grid.context(site).node_id, "query")


def seen(grid, site):
    (reply,) = grid.send_and_receive([query(grid, site)])
    return reply.content["seen"]["messages"]


@pytest.mark.parametrize("same_node_id", [False, True])
def test_a_restart_empties_the_state(same_node_id):
    grid = InProcessGrid(app, ["north"])
    nodes = grid.get_node_ids()
    assert [seen(grid, "north"), seen(grid, "north")] == [1, 2]
    grid.restart("north", same_node_id=same_node_id)
    assert seen(grid, "north") == 1 and (grid.get_node_ids() == nodes) == same_node_id


def test_a_lost_reply_is_the_superlinks_error_and_the_site_has_moved_on():
    grid = InProcessGrid(app, 1)
    grid.lose_reply(0)
    (pushed,) = grid.push_messages([query(grid, 0)])
    (reply,) = grid.pull_messages([pushed])
    assert "expired" in reply.error.reason
    assert (reply.metadata.src_node_id, reply.metadata.reply_to_message_id) == (1, pushed)
    assert seen(grid, 0) == 2


def test_a_stored_reply_goes_with_its_node():
    grid = InProcessGrid(app, 2)
    ids = grid.push_messages([query(grid, 0), query(grid, 1)])
    grid.disconnect(0)
    errors = {
        reply.metadata.reply_to_message_id: reply.has_error() for reply in grid.pull_messages(ids)
    }
    assert list(errors.items()) == [(ids[1], False), (ids[0], True)]


def test_a_generator_of_messages_fails_as_in_a_deployment():
    grid = InProcessGrid(app, 2)
    with pytest.raises(ValueError, match="must not be empty"):
        grid.send_and_receive(query(grid, site) for site in range(2))


@pytest.mark.parametrize("wish", ["raise", "hoard"])
def test_state_is_dropped_after_an_exception_or_above_its_size(wish):
    grid = InProcessGrid(app, 1)
    (reply,) = grid.send_and_receive([query(grid, 0, wish)])
    assert reply.has_error() == (wish == "raise") and seen(grid, 0) == 1


def test_an_unknown_site_is_named():
    with pytest.raises(ValueError, match="'south' is not connected"):
        InProcessGrid(app, ["north"]).lose_reply("south")


def test_a_state_may_hold_an_empty_text_or_list():
    grid = InProcessGrid(app, 1)
    grid.context(0).state["empty"] = ConfigRecord({"text": "", "list": []})
    assert [seen(grid, 0), seen(grid, 0)] == [1, 2]
