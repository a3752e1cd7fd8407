"""The manual's snippets run, on problem Q, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from functools import cache
from pathlib import Path

import flwr.app
import pytest
import torch
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.serverapp import ServerApp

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


class MyClient(NumPyClient):
    def __init__(self, *parts):
        self.model, self.loader, self.optimizer = parts

    def fit(self, parameters, config):
        self.model.load_state_dict({"x": torch.tensor(parameters[0])})
        Q.loop(self.model, self.optimizer, self.loader)
        return [self.model.x.detach().numpy()], 1, {}


def readers_own_code():
    """The names that the snippets take for granted."""
    names = {name: getattr(flwr.app, name) for name in flwr.app.__all__}
    names |= {each.__name__: each for each in (ServerAppComponents, ServerConfig, MyClient, torch)}
    names |= {"Net": Q.model, "my_loop": Q.loop, "loss_fn": Q.loss}
    names |= {"load_data": lambda context: Q.loader(site_of(context))}
    return names | {"ndarrays_to_parameters": ndarrays_to_parameters}


@snippets("diff")
@pytest.mark.parametrize(
    ("dropped", "end"), [("+", 2.6420), ("-", 3.1333)], ids=["before", "after"]
)
def test_a_conversion_runs_before_and_after(snippet, dropped, end):
    saved, names = [], readers_own_code() | {"server_app": ServerApp(), "client_app": ClientApp()}
    names["save"] = lambda arrays: saved.extend(arrays.to_numpy_ndarrays())
    names["evaluate"] = lambda _, arrays, __: saved.extend(arrays)
    exec("\n".join(line[1:] for line in snippet.splitlines() if line[:1] != dropped), names)
    server, client = names["server_app"], names["client_app"]
    if "server_fn" in names:
        server, client = ServerApp(server_fn=names["server_fn"]), ClientApp(names["client_fn"])
    federation = Federation(client, 4)
    federation.serve(server)
    assert saved[-1] == pytest.approx(end, abs=1e-4)


@snippets("python")
def test_python_runs(snippet, tmp_path):
    def run(kind):
        def client_fn(context):
            model, loader = Q.model(), Q.loader(site_of(context))
            return kind(context, model, loader, Q.loss, Q.optimizer(model)).to_client()

        done = train("numpy-client", Federation(ClientApp(client_fn), 4), Q.initial(), 2)
        assert done.total("accepted") == 8

    audited = Q.federation("numpy-client", anchors="full", state_dir=tmp_path)
    train("numpy-client", audited, Q.initial(), 2)
    context = audited.context(0)
    names = {"context": context, "state_dir": tmp_path, "grid": Q.federation("message")}
    names |= readers_own_code() | {"client": Q.client(context, state_dir=tmp_path)}
    exec(snippet, names)
    for subclass in re.findall(r"class (\w+)\(ScaffoldClient\)", snippet):
        run(names[subclass])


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
def test_commands_exist_and_have_the_flags_shown(snippet):
    """`test_engines.py` and `test_report.py` run them in full."""
    lines = snippet.replace("\\\n", "").splitlines()
    for line in re.findall("ExecStart=(.*)", "\n".join(lines)) or lines:
        program, *arguments = shlex.split(line, comments=True)
        if program.endswith("/run"):
            assert os.access(ROOT / program, os.X_OK)
            command = [
                sys.executable,
                "-m",
                f"examples.{arguments[0]}.demo" if arguments else "pytest",
            ]
        else:
            command = [Path(sys.executable).with_name(Path(program).name)]
            command += [] if arguments[0].startswith("--") else arguments[:1]
        flags = {each for each in arguments if each.startswith("--")}
        assert flags <= set(re.findall(r"--[\w-]+", usage(*command)))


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
