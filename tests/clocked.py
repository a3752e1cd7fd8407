"""Problem Q with a quorum, on a simulated clock."""

from flwr.app import Message, MetricRecord, RecordDict

from flwr_scaffold.clientapp import ScaffoldMod

from .fedavg import fedavg_app
from .federation import Federation, site_of, train
from .problems import Quadratic

Q = Quadratic()


def timed(seconds, problem=Q, api="message", fit=None, rows=None, grid=Federation):
    """Sites under the mod, whose evaluation reports their own number."""
    app = fedavg_app(fit or problem.fit_by_hand, api, [ScaffoldMod()])
    if api == "message":

        @app.evaluate()
        def evaluate(message, context):
            site = site_of(context)
            metrics = MetricRecord({"site": site, "num-examples": (rows or problem.examples)[site]})
            return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return grid(app, problem.sites, seconds=seconds)


def run(federation, rounds, after_round=None, problem=Q, **options):
    options = {"quorum": 0.75, "timeout": 1000, "seed": 0} | options
    return train("message", federation, problem.initial(), rounds, after_round, **options)


def series(done, name):
    return [each[f"scaffold/{name}"] for each in done.metrics.values()]


def hang(federation, is_hung):
    """A site stays connected and does not answer while `is_hung(site, message)` holds."""

    def respond(site, message, context):
        return None if is_hung(site, message) else federation.handle(message, context)

    federation.respond = respond
    return federation


def with_statistics(problem):
    """Sites that also keep a running mean of 3·site, as BatchNorm would."""

    def fit(site, number, arrays):
        model, examples = problem.fit_by_hand(site, number, arrays[:1])
        return model | {"mean": 0.35 * arrays[1] + 0.65 * 3 * site}, examples

    return fit
