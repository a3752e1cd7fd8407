"""The manual's snippets run, on problem Q, and its links lead somewhere."""

import itertools
import os
import re
import shlex
import subprocess
import sys
import tomllib
from functools import cache
from pathlib import Path

import flwr.app
import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.serverapp import ServerApp

from flwr_scaffold.clientapp import ScaffoldMod

from .fedavg import fedavg_app
from .federation import Federation, site_of, train
from .problems import Quadratic

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/README.md")]
Q = Quadratic()


def snippets(*languages):
    found = [
        pytest.param(text, id=f"{page.relative_to(ROOT)}:{index}")
        for page in sorted(PAGES)
        for index, (language, text) in enumerate(fenced(page))
        if language in languages
    ]
    return pytest.mark.parametrize("snippet", found)


def fenced(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def client_fn(context):
    class Plain(NumPyClient):
        def fit(self, parameters, config):
            arrays, examples = Q.fit(site_of(context), 0, parameters)
            return list(arrays.values()), examples, {}

    return Plain().to_client()


def readers_own_code():
    """The names that the snippets take for granted."""
    names = {name: getattr(flwr.app, name) for name in flwr.app.__all__}
    given = ClientApp, ServerAppComponents, ServerConfig, client_fn, ndarrays_to_parameters, torch
    names |= {each.__name__: each for each in given}
    names |= {"Net": Q.model, "my_loop": Q.loop, "loss_fn": Q.loss, "weights": [np.zeros(1)]}
    names["gradients_of"] = lambda arrays, site: [2**site * (arrays[0] - (-3, 1, 2, 5)[site])]
    return names | {"load_data": lambda context: Q.loader(site_of(context))}


@snippets("diff")
@pytest.mark.parametrize(
    ("dropped", "end"), [("+", 2.6420), ("-", 3.1333)], ids=["before", "after"]
)
def test_a_conversion_runs_before_and_after(snippet, dropped, end):
    models, names = [], readers_own_code()
    names["evaluate"] = lambda _, arrays, __: models.extend(arrays)
    exec("\n".join(line[1:] for line in snippet.splitlines() if line[:1] != dropped), names)
    grid = Federation(app := names["app"], 4)
    if "server_fn" in names:
        grid.serve(ServerApp(server_fn=names["server_fn"]))
    else:
        if "train" not in names:  # the reader's handler, as it is
            app.train()(fedavg_app(Q.fit, mods=[]))
        result = names["strategy"].start(grid, ArrayRecord(Q.model().state_dict()), 50)
        models += result.arrays.to_numpy_ndarrays()
    assert models[-1] == pytest.approx(end, abs=1e-4)


@snippets("python")
def test_python_runs(snippet, tmp_path):
    audited = Q.federation("numpy-client", anchors="full", state_dir=tmp_path)
    train("numpy-client", audited, Q.initial(), 2)
    context = audited.context(0)
    names = {
        "context": context,
        "state_dir": tmp_path,
        "client": Q.client(context, state_dir=tmp_path),
    }
    names |= readers_own_code() | {"grid": Q.federation("message"), "app": Q.modded("message").app}
    exec(snippet, names)

    def subclass_fn(context):
        model, loader = Q.model(), Q.loader(site_of(context))
        return names["Scheduled"](context, model, loader, Q.loss, Q.optimizer(model)).to_client()

    def fit(site, _, arrays):
        return {"x": names["fit"](arrays, site)[0]}, 1

    sites = {
        "def client_fn": ClientApp(names["client_fn"]),
        "class Scheduled": ClientApp(subclass_fn),
        "def fit": fedavg_app(fit, "numpy-client", [ScaffoldMod()]),
    }
    for app in (app for definition, app in sites.items() if definition in snippet):
        assert train("numpy-client", Federation(app, 4), Q.initial(), 2).total("accepted") == 8


@snippets("toml")
def test_toml_is_what_the_quickstart_runs_with(snippet):
    quickstart = tomllib.loads((ROOT / "examples/quickstart/pyproject.toml").read_text())
    assert tomllib.loads(snippet)["project"].items() <= quickstart["project"].items()


@cache
def usage(*command):
    environment = {**os.environ, "COLUMNS": "200", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    options = {"cwd": ROOT, "env": environment, "capture_output": True, "text": True}
    return subprocess.run([*command, "--help"], check=True, **options).stdout


@snippets("sh", "ini")
def test_commands_exist_and_take_the_arguments_shown(snippet):
    """`test_engines.py` and `test_report.py` run them in full."""
    lines = snippet.replace("\\\n", "").splitlines()
    for line in re.findall("ExecStart=(.*)", "\n".join(lines)) or lines:
        program, *arguments = shlex.split(line, comments=True)
        if program == "pip":
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            extras = map(project["optional-dependencies"].get, re.findall(r"\w+", arguments[1]))
            assert "flwr[simulation]" in itertools.chain(*extras)  # it must be enough to simulate
            continue
        if program.endswith("/run"):
            assert os.access(ROOT / program, os.X_OK)
            module = f"examples.{arguments[0]}.demo" if arguments else "pytest"
            command, name = [sys.executable, "-m", module], arguments[0] if arguments else module
        else:
            command = [Path(sys.executable).with_name(name := Path(program).name)]
            command += [] if arguments[0].startswith("--") else arguments[:1]
        words = {name, *(each for each in arguments if each.startswith("--"))}
        assert words <= set(re.findall(r"[\w-]+", usage(*command)))


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_and_no_snippet_goes_untested(page):
    assert {language for language, _ in fenced(page)} <= {
        "diff",
        "python",
        "toml",
        "sh",
        "ini",
        "text",
    }
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
