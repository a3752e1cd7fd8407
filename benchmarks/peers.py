"""Problem Q under faults and with momentum: flwr-scaffold beside NVFlare and declearn."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from declearn.model.sklearn import NumpyVector
from declearn.optimizer.modules import ScaffoldClientModule, ScaffoldServerModule
from flwr.app import ArrayRecord
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.app_constant import AlgorithmConstants
from nvflare.app_common.workflows.scaffold import scaffold_aggregate_fn
from nvflare.app_opt.pt.scaffold import PTScaffoldHelper

from flwr_scaffold.testing import InProcessGrid

from .sites import Task, quadratics, quiet

SITE, ROUND = 3, 3  # where and when the fault strikes
DELTA = AlgorithmConstants.SCAFFOLD_CTRL_DIFF


CURVATURES, CENTRES, STEPS = np.array([1, 2, 4, 8]), np.array([-3, 1, 2, 5]), 10


@dataclass
class Problem:
    rate: float = 0.02
    momentum: float = 0.0

    def task(self) -> Task:
        slopes = -CURVATURES * CENTRES
        return quadratics(
            CURVATURES.tolist(), slopes.tolist(), 0.0, STEPS, lr=self.rate, momentum=self.momentum
        )


def flwr_scaffold(problem: Problem, rounds: int, fault: str | None) -> float:
    task = problem.task()
    grid = InProcessGrid(task.app_with_init(), 4)

    def strike(number: int, _: ArrayRecord) -> None:
        if (fault, number) == ("lost", ROUND - 1):
            grid.lose_reply(SITE)
        if (fault, number) == ("restart", ROUND - 1):
            grid.restart(SITE, same_node_id=True)  # so the server is not told

    return float(task.run(rounds, strike, grid, init="zeros").arrays["x"].numpy()[0])


def nvflare(problem: Problem, rounds: int, fault: str | None) -> float:
    def start() -> tuple[PTScaffoldHelper, Task]:
        helper, task = PTScaffoldHelper(), problem.task()
        helper.init(task.model)
        return helper, task

    sites, server, control = [start() for _ in range(4)], problem.task().model, np.zeros(1)
    for number in range(1, rounds + 1):
        if (fault, number) == ("restart", ROUND):
            sites[SITE] = start()
        results = []
        for site, (helper, task) in enumerate(sites):
            model = task.model
            model.load_state_dict(server.state_dict())
            helper.load_global_controls({"x": control})
            optimizer, controls = task.optimizer(model.parameters()), helper.get_params()
            optimizer.register_step_post_hook(
                lambda *_, h=helper, m=model, c=controls: h.model_update(m, problem.rate, *c)
            )
            task.loop(optimizer, site, {"server-round": number})
            helper.terms_update(model, problem.rate, *controls, server)
            meta = {DELTA: copy.deepcopy(helper.get_delta_controls()), "client_name": str(site)}
            if (fault, site, number) != ("lost", SITE, ROUND):
                results.append(FLModel(params={"x": model.x.detach().numpy().copy()}, meta=meta))
        merged = scaffold_aggregate_fn(results)
        server.load_state_dict({"x": torch.tensor(merged.params["x"])})
        control = control + merged.meta[DELTA]["x"]  # as its Scaffold workflow does
    return server.x.item()


def declearn(problem: Problem, rounds: int, fault: str | None) -> float:
    sites, server, x = [ScaffoldClientModule() for _ in range(4)], ScaffoldServerModule(), 0.0
    for number in range(1, rounds + 1):
        if (fault, number) == ("restart", ROUND):
            sites[SITE] = ScaffoldClientModule()
        shared, ends = server.collect_aux_var(), []
        for site, module in enumerate(sites):
            module.process_aux_var(shared)
            y, velocity = x, 0.0
            for _ in range(STEPS):
                gradient = np.array([CURVATURES[site] * (y - CENTRES[site])])
                corrected = module.run(NumpyVector({"x": gradient})).coefs["x"][0]
                velocity = problem.momentum * velocity + corrected  # as torch's
                y -= problem.rate * velocity
            delta = module.collect_aux_var()
            if (fault, site, number) != ("lost", SITE, ROUND):
                ends.append(y)
                server.process_aux_var(delta)
        x = np.mean(ends)
    return x


def main() -> None:
    quiet()
    cases = {
        "no fault": (Problem(), 200, None),
        "one lost reply": (Problem(), 200, "lost"),
        "one restart": (Problem(), 200, "restart"),
        "momentum 0.9, η = 0.01": (Problem(rate=0.01, momentum=0.9), 200, None),
        "momentum 0.9": (Problem(momentum=0.9), 200, None),
        "momentum 0.9, 1,000 rounds": (Problem(momentum=0.9), 1000, None),
    }
    print(f"{'optimum 3.1333':28}{'flwr-scaffold':>14}{'NVFlare':>14}{'declearn':>14}")
    for name, case in cases.items():
        ends = "".join(f"{run(*case):14.5g}" for run in (flwr_scaffold, nvflare, declearn))
        print(f"{name:28}{ends}", flush=True)


if __name__ == "__main__":
    main()
