"""Problem Q under faults and with momentum: flwr-scaffold beside NVFlare and declearn."""

import copy
import logging

import numpy as np
import torch
from declearn.model.sklearn import NumpyVector
from declearn.optimizer.modules import ScaffoldClientModule, ScaffoldServerModule
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.app_constant import AlgorithmConstants
from nvflare.app_common.workflows.scaffold import scaffold_aggregate_fn
from nvflare.app_opt.pt.scaffold import PTScaffoldHelper

from tests.federation import after, train
from tests.problems import Quadratic

SITE, ROUND = 3, 3  # where and when the fault strikes
DELTA = AlgorithmConstants.SCAFFOLD_CTRL_DIFF


def ours(problem, rounds, fault):
    federation = problem.federation("message")
    federation.lose(lambda *event: fault == "lost" and event == (SITE, ROUND))

    def restart(_):  # under the same node id, so the server is not told
        federation.connect(SITE, federation.disconnect(SITE).node_id)

    events = after({ROUND - 1: restart} if fault == "restart" else {})
    return train("message", federation, problem.initial(), rounds, events, init="zeros").final["x"][
        0
    ]


def nvflare(problem, rounds, fault):
    def start():
        helper, model = PTScaffoldHelper(), problem.model()
        helper.init(model)
        return helper, model

    sites, server, control = [start() for _ in range(4)], problem.model(), np.zeros(1)
    for number in range(1, rounds + 1):
        if (fault, number) == ("restart", ROUND):
            sites[SITE] = start()
        results = []
        for site, (helper, model) in enumerate(sites):
            model.load_state_dict(server.state_dict())
            helper.load_global_controls({"x": control})
            optimizer, controls = problem.optimizer(model), helper.get_params()
            optimizer.register_step_post_hook(
                lambda *_, h=helper, m=model, c=controls: h.model_update(m, problem.rate, *c)
            )
            problem.loop(model, optimizer, problem.loader(site))
            helper.terms_update(model, problem.rate, *controls, server)
            meta = {DELTA: copy.deepcopy(helper.get_delta_controls()), "client_name": str(site)}
            if (fault, site, number) != ("lost", SITE, ROUND):
                results.append(FLModel(params={"x": model.x.detach().numpy().copy()}, meta=meta))
        merged = scaffold_aggregate_fn(results)
        server.load_state_dict({"x": torch.tensor(merged.params["x"])})
        control = control + merged.meta[DELTA]["x"]  # as its Scaffold workflow does
    return server.x.item()


def declearn(problem, rounds, fault):
    sites, server, x = [ScaffoldClientModule() for _ in range(4)], ScaffoldServerModule(), 0.0
    for number in range(1, rounds + 1):
        if (fault, number) == ("restart", ROUND):
            sites[SITE] = ScaffoldClientModule()
        shared, ends = server.collect_aux_var(), []
        for site, module in enumerate(sites):
            module.process_aux_var(shared)
            y, velocity = x, 0.0
            for _ in range(problem.steps):
                gradient = np.array([problem.curvatures[site] * (y - problem.centres[site])])
                corrected = module.run(NumpyVector({"x": gradient})).coefs["x"][0]
                velocity = problem.sgd.get("momentum", 0) * velocity + corrected  # as torch's
                y -= problem.rate * velocity
            delta = module.collect_aux_var()
            if (fault, site, number) != ("lost", SITE, ROUND):
                ends.append(y)
                server.process_aux_var(delta)
        x = np.mean(ends)
    return x


def main():
    logging.disable(logging.WARNING)
    cases = {
        "no fault": (Quadratic(), 200, None),
        "one lost reply": (Quadratic(), 200, "lost"),
        "one restart": (Quadratic(), 200, "restart"),
        "momentum 0.9, η = 0.01": (Quadratic(rate=0.01, sgd={"momentum": 0.9}), 200, None),
        "momentum 0.9": (Quadratic(sgd={"momentum": 0.9}), 200, None),
        "momentum 0.9, 1,000 rounds": (Quadratic(sgd={"momentum": 0.9}), 1000, None),
    }
    print(f"{'optimum 3.1333':28}{'flwr-scaffold':>14}{'NVFlare':>14}{'declearn':>14}")
    for name, case in cases.items():
        ends = "".join(f"{each(*case):14.5g}" for each in (ours, nvflare, declearn))
        print(f"{name:28}{ends}", flush=True)


if __name__ == "__main__":
    main()
