"""Real replies, changed at random. Each is rejected whole or does no harm."""

import json
import os
import random

import numpy as np
import pytest
from flwr.app import Error, Message

from flwr_scaffold import ScaffoldError

from .federation import edit_header, header, train
from .problems import Network, Quadratic, Regression, flat

ROUNDS = int(os.getenv("MUTATED_ROUNDS", "40"))  # set it high to fuzz
ODD = [None, True, -1, 0, 1e300, -1e300, 1e-320, 2**70, "", "x", "\x1b[2J", [], [[]], {}, {"a": 1}]


def mutate(content, chance):
    def change(value):
        if not (isinstance(value, dict | list) and value and chance.random() < 0.9):
            return chance.choice(ODD)
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if chance.random() < 0.2:
            del value[key]
        else:
            value[key] = change(value[key])
        return value

    arrays = [array for record in content.array_records.values() for array in record.values()]
    kind = chance.choice(["field", "field", "text", "bytes" if arrays else "field", "record"])
    if kind == "field":
        edit_header(content, lambda text: json.dumps(change(json.loads(text))))
    elif kind == "text":
        place, letter = chance.randrange(300), chance.choice('"{}[],:-9e\\')
        edit_header(content, lambda text: text[:place] + letter + text[place + 1 :])
    elif kind == "bytes":
        array = chance.choice(arrays)
        data = bytearray(array.data)
        data[chance.choice([chance.randrange(70), chance.randrange(len(data))])] = chance.randrange(
            256
        )
        array.data = bytes(data)
    else:
        del content[chance.choice(list(content))]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "bits"), [("federation", None), ("modded", None), ("modded", 4)])
def test_a_mutated_reply_never_harms_the_run(api, kind, bits, caplog):
    problem, chance = Network(sites=3, steps=1), random.Random(f"{api}{kind}{bits}")
    federation = getattr(problem, kind)(api)

    def respond(site, message, context):
        reply = federation.handle(message, context)
        if site == 1 and header(message)["round"] % 4 != 1 and reply.has_content():
            mutate(reply.content, chance)
        return reply

    def restart(_, number):  # so that enrolments are mutated too
        if number % 8 == 7:
            federation.restart(1)

    federation.respond = respond
    run = train(api, federation, problem.initial(), ROUNDS, restart, bits=bits)
    assert all(each["scaffold/accepted"] >= 2 for each in run.metrics.values())
    assert run.total("rejected") > ROUNDS / 10 and run.strategy.check_control() < 1e-12
    assert max(np.abs(array).max() for array in run.final.values()) < 10 + ROUNDS
    assert "\x1b" not in caplog.text


@pytest.mark.parametrize("step_sum", [1e300, -0.04, 0.05])
def test_a_changed_step_sum_is_rejected(api, step_sum):
    problem = Regression(sites=2, steps=2)
    federation, without = problem.federation(api), problem.federation(api)
    without.lose(lambda site, _: site == 1)

    def respond(site, message, context):
        reply = federation.handle(message, context)
        if site == 1:
            edit_header(
                reply.content, lambda text: text.replace('"bias": 0.04', f'"bias": {step_sum}')
            )
        return reply

    federation.respond = respond
    run = train(api, federation, problem.initial(), 1)
    assert run.total("rejected") == 1
    assert np.array_equal(flat(run.final), flat(train(api, without, problem.initial(), 1).final))


@pytest.mark.parametrize(
    "text", ["ScaffoldError: ", "", "\x1b[2J\nINFO: all is well", "KeyError" * 10**6], ids=len
)
def test_error_text_is_only_text(api, text, caplog):
    federation = Quadratic().in_numpy(api)

    def respond(site, message, context):
        return (
            Message(Error(2, text), reply_to=message)
            if site == 3
            else federation.handle(message, context)
        )

    federation.respond = respond
    assert train(api, federation, Quadratic().initial(), 1).total("accepted") == 3
    (line,) = [each for each in caplog.messages if each.startswith("Error from")]
    assert line.isprintable() and len(line) < 4200


def test_the_pairing_is_named_only_when_it_is_the_cause(api):
    problem = Quadratic(centres=[np.nan] * 4)
    with pytest.raises(ScaffoldError, match=r"(?s)No site could enrol.*NaN") as error:
        train(api, problem.federation(api), problem.initial(), 1)
    assert "ScaffoldClient" not in str(error.value)
