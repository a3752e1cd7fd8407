"""A storm: a random mix of options, kinds of site and faults, with kills and resumes.

Every option of the strategies belongs in `draw_options`.
"""

import hashlib
import random
import shutil

import numpy as np
from flwr.app import Error, Message

from flwr_scaffold import ScaffoldError

from .federation import STRATEGIES, Deployed, Federation, header, train
from .oracle import Oracle, best_round, optimum
from .storm_sites import KINDS, Sites, flat

OF_REPLIES = "lost", "expired", "raised", "repeated", "rerun"
OF_SITES = "restart", "new node", "wipe", "corrupt", "back up", "restore", "lose folder", "grow"
STORMY_ROUNDS, MOST_ROUNDS = 24, 400
STEPS = [
    {},
    {},
    {"server_momentum": "auto"},
    {"server_momentum": "auto", "average": True},
    {"server_momentum": 0.3},
    {"server_learning_rate": 0.8},
    {"server_optimizer": "adam"},
    {"server_optimizer": "sgd"},
    {"server_optimizer": "spectral"},
    {"average": False},
]


class Killed(BaseException):
    pass


def draw_options(draw, api, is_secure):
    """Any mix of options that the strategy allows."""
    options = {
        "fraction": draw.choice([1.0, 1.0, 0.6]),
        "fraction_evaluate": draw.choice([0.0, 0.0, 1.0]),
        "weighting": draw.choice(["examples", "examples", "uniform"]),
        "guard": draw.choice(["auto", "auto", "auto", False, True]),
        "controls": draw.random() < 0.95,
        "retire_after": draw.choice([None, None, 7]),
        "seed": draw.randrange(99),
        **draw.choice(STEPS),
    }
    if draw.random() < 0.3:
        options |= {"monitor": "central/loss", "patience": draw.choice([None, None, 12])}
    if is_secure:
        return options | {"secure_aggregation": True}
    options |= {"bits": draw.choice([None, None, 8, 4]), "outlier_limit": draw.choice([None, 5])}
    if api == "message":
        options["quorum"] = draw.choice([1.0, 0.5, 0.7])
    return options


def subclass_of(strategy):
    """One that overrides aggregation, and so is shown each site's model."""

    class Subclass(strategy):
        def aggregate_train(self, *arguments):
            return super().aggregate_train(*arguments)

        def aggregate_fit(self, *arguments):
            return super().aggregate_fit(*arguments)

    return Subclass


class Storm:
    """One seeded federation, which is struck for a while and then left to settle."""

    def __init__(self, seed, folder):
        draw = self.draw = random.Random(seed)
        self.api = draw.choice(["message", "message", "message", "numpy-client"])
        self.kind = draw.choice(KINDS[self.api])
        self.is_secure = (
            self.api == "message" and self.kind != "correct_drift" and draw.random() < 0.1
        )
        self.options = draw_options(draw, self.api, self.is_secure)
        if draw.random() < 0.3:
            self.options["kind"] = subclass_of(STRATEGIES[self.api])
        if self.is_secure or draw.random() < 0.8:
            self.options["state_dir"] = folder / "server"
        self.site_folder = folder / "sites" if self.is_secure or draw.random() < 0.6 else None
        self.is_deployed = draw.random() < 0.3

        count = 5 if self.is_secure else draw.randrange(5, 8)
        shapes = draw.choice([[(8,)], [(2, 4), (2,)], [(3, 4), (2, 3), (2,)]])
        self.sites = Sites(np.random.default_rng(seed), count, shapes)
        self.seconds = [draw.choice([1, 1, 1.2, 2.5, 3.5]) for _ in range(count)]
        # Each special part goes to another site, and three sound sites are always left.
        odd = draw.sample(range(count), 2)
        self.broken = (
            {odd[0]} if self.options.get("outlier_limit") and draw.random() < 0.6 else set()
        )
        for site in self.broken:
            self.sites.centres[site] *= 1000
        self.absentee, self.absence = odd[1], draw.choice([None, "away", "hung"])
        start = draw.randrange(2, 10)
        self.absent_rounds = range(start, draw.choice([start + 3, start + 14, MOST_ROUNDS + 1]))

        if not self.broken and draw.random() < 0.3:
            self.sites.without_rows.add(odd[0])

        # A killed server forgets a round. If a site then lost its folder too, nobody could tell.
        self.unheard_since_kill = set()
        self.losses = {}  # of the global model, by round
        self.oracle, self.number = Oracle(self.options.get("bits")), 0
        self.kills = draw.randrange(3) if "state_dir" in self.options else 0
        self.faults, self.previous, self.distance = {}, {}, np.inf

    def __repr__(self):
        sites = self.api, self.kind, self.sites.shapes, self.sites.examples, self.site_folder
        absence = self.absence, self.absentee, self.absent_rounds
        odd = f"broken: {self.broken}, without rows: {self.sites.without_rows}, {absence}"
        return f"{sites}, deployed: {self.is_deployed}, {odd}, {self.options}"

    def run(self):
        """Start the server, and start it again after every kill."""
        options = {"secure_aggregation": True} if self.is_secure else {}
        app = self.sites.app(self.api, self.kind, state_dir=self.site_folder, **options)
        for _ in range(8):
            self.federation = Federation(app, len(self.seconds), seconds=self.seconds)
            self.federation.respond = self.respond
            self.faults, self.previous, self.online = {}, {}, set(range(len(self.seconds)))
            grid = Deployed(self.federation) if self.is_deployed else self.federation
            arguments = self.api, grid, self.sites.initial(), MOST_ROUNDS, self.after_round
            try:
                return train(*arguments, timeout=30, **self.options)
            except Killed:
                self.kills -= 1
                self.unheard_since_kill = set(range(len(self.seconds)))
            except ScaffoldError as error:  # a storm may leave nobody to answer
                if "usable reply" not in str(error) or "state_dir" not in self.options:
                    raise
        raise AssertionError("The run never got going again.")

    @property
    def must_converge(self):
        """FedAvg stops short of the optimum, and Adam goes on circling it."""
        is_adam = self.options.get("server_optimizer") == "adam"
        return self.options["controls"] and not is_adam and not self.is_out_of_patience

    @property
    def is_out_of_patience(self):
        patience = self.options.get("patience")
        return patience and self.losses and max(self.losses) - best_round(self.losses) >= patience

    def respond(self, site, message, context):
        asked = header(message)
        is_work = asked.get("task") in ("train", "sum")
        fault = self.faults.get(site) if asked else None
        if site == self.absentee and self.absence == "hung" and self.number in self.absent_rounds:
            return None
        if fault == "raised":
            return Message(Error(2, "The handler raised."), reply_to=message)
        reply = self.handle(site, message, context, arrives=fault in (None, "rerun"))
        old_message, old_reply = self.previous.get(site, (message, None))
        self.previous[site] = (
            (message, reply) if asked.get("task") == "train" else (old_message, None)
        )
        if fault == "rerun" and old_reply:  # an old instruction runs last, and its state stays
            self.federation.handle(old_message, context)
        if is_work and self.api == "message" and self.is_time_to_kill(0.02):
            raise Killed
        if fault == "repeated":
            is_content = old_reply and old_reply.has_content()
            return Message(old_reply.content, reply_to=message) if is_content else None
        if fault == "expired":
            self.federation.lose_reply(site)
        return None if fault == "lost" else reply

    def handle(self, site, message, context, arrives):
        """Run the app, and tell the oracle what has left the site."""
        self.sites.trained.pop(site, None)
        reply = self.federation.handle(message, context)
        asked, answered = header(message), header(reply)
        trained = self.sites.trained.pop(site, None)
        has_left = reply.has_content() and (answered or asked.get("task") == "sum")
        if trained and has_left and (trained.count or answered["init"]):
            trained.round = asked["round"] - (not trained.count)
            trained.weight = trained.weight if self.options["weighting"] == "examples" else 1
            trained.starts_from_c, trained.arrives = answered.get("source") != "own", arrives
            self.oracle.record(site, trained)
        return reply

    def after_round(self, run, number):
        """Check c, strike or see whether the run has settled, and give a central loss."""
        self.check_and_strike(run, number)
        loss = np.square(
            flat(run.models[number].values()) - self.sites.centres[self.absentee]
        ).sum()
        if number > min(run.models) and self.is_complete(run, number):
            self.losses[number] = loss, run.models[number]
        return loss, {}

    def is_complete(self, run, number):
        """Whether some site's reply has counted in this round."""
        return any(member.last_heard == number for member in run.strategy.members.values())

    def check_and_strike(self, run, number):
        is_start, self.number = number == min(run.models), number
        if is_start:  # the server has forgotten the rounds after its checkpoint
            self.losses = {past: kept for past, kept in self.losses.items() if past <= number}
        heard = {
            int(site)
            for site, member in run.strategy.members.items()
            if member.last_heard == number
        }
        self.unheard_since_kill -= set() if is_start else heard
        if number and self.options["controls"]:
            c = flat(run.strategy.control.values())
            check = self.oracle.check_secure_c if self.is_secure else self.oracle.check_c
            check(c, run.strategy.members)
        if not is_start and self.is_time_to_kill(0.1):
            raise Killed
        self.faults = {}
        is_away = self.absence == "away" and number in self.absent_rounds
        if is_away == (self.absentee in self.online):
            (self.federation.disconnect if is_away else self.federation.connect)(self.absentee)
            self.online ^= {self.absentee}
        if self.absence == "hung" and number == self.absent_rounds.stop:
            self.federation.restart(self.absentee, same_node_id=self.draw.random() < 0.5)
        if self.is_secure and not number:  # a site that missed enrolment could not join alone
            return
        if number < STORMY_ROUNDS:
            site = self.draw.choice(sorted(self.online))
            self.faults[site] = self.draw.choice([*OF_REPLIES, None])
            self.strike(self.draw.choice(sorted(self.online)), self.draw.choice(OF_SITES))
            return
        self.distance = np.abs(flat(run.models[number].values()) - self.optimum()).max()
        has_calmed = number >= STORMY_ROUNDS + 5  # so the storm's last replies have arrived
        if has_calmed and (self.distance < 1e-3 or not self.must_converge):
            run.strategy.stop()

    def optimum(self):
        """Of the sites that count."""
        is_gone = self.absence and self.absent_rounds.stop > MOST_ROUNDS
        out = self.broken | self.sites.without_rows | ({self.absentee} if is_gone else set())
        weights = [
            (site not in out) * (examples if self.options["weighting"] == "examples" else 1)
            for site, examples in enumerate(self.sites.examples)
        ]
        return optimum(self.sites.curvatures, self.sites.centres, weights)

    def is_time_to_kill(self, chance):
        return self.kills and self.number < STORMY_ROUNDS and self.draw.random() < chance

    def strike(self, site, fault):
        if fault in ("restart", "new node"):
            self.federation.restart(site, same_node_id=fault == "restart")
        elif fault == "grow":
            self.sites.examples[site] += 1
        name = f"site-{hashlib.sha256(str(site).encode()).hexdigest()[:32]}"
        for folder in self.site_folder.glob(f"*/{name}") if self.site_folder else []:
            if fault == "lose folder" and site not in self.unheard_since_kill:
                shutil.rmtree(folder)
            for path in [*folder.glob("state.safetensors"), *folder.glob("sum-*.safetensors")]:
                backup = path.with_suffix(".backup")
                if fault == "wipe":
                    path.unlink()
                elif fault == "corrupt":
                    path.write_bytes(path.read_bytes()[:-1] + b"!")
                elif fault == "back up":
                    shutil.copy(path, backup)
                elif fault == "restore" and backup.exists():
                    shutil.copy(backup, path)
