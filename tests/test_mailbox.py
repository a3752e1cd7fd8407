"""What a deployment does to replies: pulls that block, and replies that go with their node."""

import threading

import pytest

from .clocked import Q, run, series, timed
from .federation import Federation, after, header

PATIENCE = 60  # seconds, after which a test that would otherwise hang fails


class Remote(Federation):
    """A SuperLink on the real clock. Site 3's training replies are there only once `arrived`."""

    def __init__(self, *given, **named):
        super().__init__(*given, **named)
        self.arrived, self.pulled = threading.Event(), threading.Event()
        self.slow, self.is_uploading = set(), False

    def respond(self, site, message, context):
        if site == 3 and header(message).get("task") == "train":
            self.slow.add(message.metadata.message_id)
        return self.handle(message, context)

    def pull_messages(self, message_ids):
        if not self.slow.intersection(message_ids):
            return super().pull_messages(message_ids)
        if self.is_uploading:
            assert self.arrived.wait(PATIENCE), "the pull held the run up"
        if not self.arrived.is_set():
            return super().pull_messages(set(message_ids) - self.slow)
        replies = super().pull_messages(message_ids)
        self.pulled.set()
        return replies


def test_a_slow_upload_holds_no_round_up_and_counts_when_it_is_done():
    federation = timed(None, grid=Remote)
    federation.is_uploading = True

    def finish(_):
        federation.arrived.set()
        assert federation.pulled.wait(PATIENCE)

    done = run(federation, 4, after({2: finish}))
    assert series(done, "busy")[:2] == [1, 1] and done.total("late") and not done.total("missed")


def test_an_upload_that_never_ends_is_given_up_at_the_timeout():
    federation = timed(None, grid=Remote)
    federation.is_uploading = True
    done = run(federation, 1, quorum=1.0, timeout=1)
    federation.arrived.set()
    assert series(done, "missed") == [1] and series(done, "accepted") == [3]


def test_a_reply_is_fetched_while_the_server_evaluates():
    federation = timed(None, grid=Remote)

    def answer_and_leave(_):
        federation.arrived.set()
        assert federation.pulled.wait(PATIENCE)
        federation.disconnect(3)

    done = run(federation, 2, after({1: answer_and_leave}))
    assert series(done, "late") == [0, 1] and not done.total("missed")


def test_a_reply_is_fetched_while_the_sites_evaluate():
    federation = timed({3: 1.5})
    done = run(federation, 2, after({1: lambda _: federation.disconnect(3)}), fraction_evaluate=1.0)
    assert series(done, "late") == [0, 1] and done.strategy.members["3"].weight == Q.examples[3]


@pytest.mark.parametrize(("timeout", "least"), [(60, 60), (86400, 86400), (None, 1e7)])
def test_every_message_lives_a_little_longer_than_its_timeout(timeout, least):
    federation, lives = timed(1), []
    federation.respond = lambda _, message, context: (
        lives.append(message.metadata.ttl) or federation.handle(message, context)
    )
    run(federation, 1, timeout=timeout, fraction_evaluate=1.0)
    assert len(lives) == 12 and min(lives) > least and (not timeout or max(lives) < 1.3 * timeout)


def test_an_error_in_a_pull_reaches_the_run():
    class Broken(Federation):
        def pull_messages(self, message_ids):
            raise ConnectionError("The SuperLink is gone.")

    with pytest.raises(ConnectionError):
        run(timed(None, grid=Broken), 1)


def test_holding_a_reply_leaves_the_arrays_that_it_shares_with_a_site():
    """A simulation hands over the very objects that a handler may also keep in its context."""
    shared = []

    class Sharing(Federation):
        def pull_messages(self, message_ids):
            replies = super().pull_messages(message_ids)
            records = (each for reply in replies for each in reply.content.array_records.values())
            shared.extend(array for record in records for array in record.values())
            return replies

    def look(*_):
        assert all(array.data for array in shared)

    assert run(timed({3: 1.5}, grid=Sharing), 3, look, fraction_evaluate=1.0).total("late")
    assert shared
