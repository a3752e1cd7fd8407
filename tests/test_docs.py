"""The manual's snippets run, on problem Q, and its links lead somewhere."""

import contextlib
import importlib
import io
import itertools
import os
import re
import shlex
import subprocess
import sys
import tomllib
from collections import OrderedDict
from functools import cache, partial
from pathlib import Path
from unittest import mock

import flwr.app
import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord
from flwr.cli.build import build
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.serverapp import ServerApp
from packaging.requirements import Requirement

from flwr_scaffold._cli import main
from flwr_scaffold.clientapp import ScaffoldMod

from .fedavg import fedavg_app
from .federation import Federation, site_of, train
from .problems import Quadratic
from .sites import descend, sgd

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *ROOT.glob("docs/*.md"),
    *ROOT.glob("examples/**/README.md"),
]
TUTORIAL, PERSONAL = ROOT / "docs/tutorial.md", ROOT / "docs/personal.md"
Q = Quadratic()


def snippets(*languages):
    found = [
        pytest.param(text, id=f"{page.relative_to(ROOT)}:{index}")
        for page in sorted(PAGES)
        if page not in (TUTORIAL, PERSONAL) or "sh" in languages  # they have tests of their own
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


ZERO = np.zeros((1, 1), np.float32)


def examples_of(site):
    """Ten rows on which a line's squared error is the site's loss in problem Q."""
    inputs = np.full((10, 1), np.sqrt(Q.curvatures[site] / 2), np.float32)
    return inputs, inputs * Q.centres[site]


def make_keras_model():
    import keras

    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])


def make_learner(site):
    from fastai.basics import SGD, DataLoader, DataLoaders, Learner

    loaders = DataLoaders(
        DataLoader(list(zip(*examples_of(site), strict=True)), 1), DataLoader([], 1)
    )
    model, loss = torch.nn.Linear(1, 1, bias=False), torch.nn.functional.mse_loss
    return Learner(loaders, model, loss, SGD, lr=0.02)


def rows_of(site, classes=2):
    random = np.random.default_rng(site)
    features = random.normal(site / 2 - 0.75, 0.8, (30, 3))
    scores = features @ [1, -1, site / 3] + random.logistic(size=30)
    return features, np.digitize(scores, [0, 1.5][: classes - 1])


def readers_own_code():
    """The names that the snippets take for granted."""
    names = {name: getattr(flwr.app, name) for name in flwr.app.__all__}
    given = ClientApp, ServerAppComponents, ServerConfig, client_fn, ndarrays_to_parameters, torch
    names |= {each.__name__: each for each in given}
    names |= {"Net": Q.model, "my_loop": Q.loop, "loss_fn": Q.loss, "weights": [np.zeros(1)]}
    names |= {
        each.__name__: each for each in (examples_of, make_keras_model, make_learner, rows_of)
    }
    names["arrays"], names["ROWS_AT_ALL_SITES"] = ArrayRecord(Q.model().state_dict()), 4 * 30
    names["initial_params"] = {"params": {"line": {"kernel": ZERO}}}
    names["loss_of"] = lambda tree, row: (
        (row[0] @ tree["params"]["line"]["kernel"] - row[1]) ** 2
    )[0]
    names["train_from"] = lambda arrays, site: [Q.fit_by_hand(site, 0, arrays)[0]["x"]]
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
def test_python_runs(snippet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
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
        return dict(zip("ab", names["fit"](arrays, site), strict=False)), 1

    modded = Federation(fedavg_app(fit, "numpy-client", [ScaffoldMod()]), 4)
    if "def estimator_of" in snippet:
        for classes, rows in (2, 1), (3, 3):
            names |= {"CLASSES": classes, "rows_of": partial(rows_of, classes=classes)}
            run = train("numpy-client", modded, {"a": np.zeros((rows, 3)), "b": np.zeros(rows)}, 40)
            sites = map(names["rows_of"], range(4))
            features, labels = map(np.concatenate, zip(*sites, strict=True))
            pooled = names["LogisticRegression"](tol=1e-10).fit(features, labels)
            ours = names["estimator_of"](list(run.final.values()))
            np.testing.assert_allclose(
                ours.predict_proba(features), pooled.predict_proba(features), atol=1e-6
            )
    elif "def fit" in snippet:
        assert train("numpy-client", modded, {"a": ZERO}, 16).final["a"] == pytest.approx(
            47 / 15, abs=1e-3
        )
    if "SummaryWriter" in snippet:
        assert b"federated/loss" in next(tmp_path.glob("tensorboard/events*")).read_bytes()

    sites = {
        "def client_fn": ClientApp(names["client_fn"]),
        "class Scheduled": ClientApp(subclass_fn),
    }
    for app in (app for definition, app in sites.items() if definition in snippet):
        assert train("numpy-client", Federation(app, 4), Q.initial(), 2).total("accepted") == 8


@snippets("toml")
def test_toml_names_the_package_as_the_engine_test_installs_it(snippet):
    listed = map(Requirement, tomllib.loads(snippet)["project"]["dependencies"])
    assert {each.name: (each.url or "")[:11] for each in listed} == {
        "flwr": "",
        "flwr-scaffold": "git+file://",
    }


def test_the_tutorial_from_top_to_bottom(tmp_path, monkeypatch, capsys):
    _, app, change, script, command, shown, project, _ = (text for _, text in fenced(TUTORIAL))
    for hunk in change.split("\n\n"):
        old, new = ("\n".join(k[1:] for k in hunk.splitlines() if k[0] == sign) for sign in "-+")
        assert app.count(old) == 1
        app = app.replace(old, new)
    (folder := tmp_path / "digits").mkdir()
    monkeypatch.chdir(folder), monkeypatch.syspath_prepend(folder)
    Path("digits.py").write_text(app), Path("pyproject.toml").write_text(project)
    exec(script, {})
    assert main(shlex.split(command)[1:]) == 0 and Path("report.png").exists()
    printed, expected = (
        re.findall(r"^(?:fedavg|scaffold) +(?:beats fedavg by )?([\d.]+)", text, re.MULTILINE)
        for text in (capsys.readouterr().out, shown)
    )
    assert len(expected) == 3
    assert list(map(float, printed)) == pytest.approx(list(map(float, expected)), abs=0.01)
    build(folder)
    del sys.modules["digits"]  # an example has a package of that name


def test_both_recipes_for_a_model_at_each_site(tmp_path):
    """All sites' lines have a slope of 2, but for site 2's and for site 3's training rows."""
    slopes, inputs = [(2, 2), (2, 2), (3, 3), (1, 2)], torch.tensor([[-1.0], [1.0]])

    def make():
        body, head = torch.nn.Linear(1, 1, bias=False), torch.nn.Linear(1, 1)
        torch.nn.init.ones_(head.weight).requires_grad_(False), torch.nn.init.zeros_(head.bias)
        return torch.nn.Sequential(OrderedDict(body=body, head=head))

    def error(model, rows):
        return (model(inputs) - rows).square().mean()

    names = readers_own_code() | {
        "Net": make,
        "SITE_FOLDER": tmp_path,
        "rows_of": lambda context: [
            k * inputs + site_of(context) for k in slopes[site_of(context)]
        ],
        "fit": lambda model, rows: descend(
            sgd(model.parameters(), 0.2), lambda: error(model, rows)
        ),
        "loss_of": lambda *given: error(*given).item(),
    }
    exec("\n".join(text for _, text in fenced(PERSONAL)), names)
    federation = Federation(names["app"], 4, {"rounds": 4})
    run = train("message", federation, {"weight": ZERO + 1}, 4, fraction_evaluate=1.0)
    assert run.final["weight"] == pytest.approx(2, abs=1e-3)
    own = [
        torch.load(tmp_path / f"model-{site}.pt", weights_only=True).values() for site in range(4)
    ]
    found = [[slope.item(), bias.item()] for slope, _, bias in own]
    np.testing.assert_allclose(found, [[2, 0], [2, 1], [3, 2], [2, 3]], atol=0.01)


def test_each_message_that_the_manual_explains_is_one_that_the_package_gives():
    source = " ".join(path.read_text() for path in ROOT.glob("flwr_scaffold/**/*.py"))
    source = re.sub(r'"\s*\n\s*f?"', "", source)  # a message may be broken over lines
    rows = re.findall(r"^\| (`[^|]*) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    quoted = [
        each for row in rows for each in re.findall("`(.*?)`", row) if "scaffold/" not in each
    ]
    assert len(quoted) > 15 and [each for each in quoted if each not in source] == []


@cache
def usage(*command):
    if str(command[-1]).startswith("examples."):  # a new process would import torch again
        with (
            mock.patch("sys.argv", [command[-1], "--help"]),
            contextlib.redirect_stdout(io.StringIO()) as text,
            pytest.raises(SystemExit, match="0"),
        ):
            importlib.import_module(command[-1]).main()
        return text.getvalue()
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
            if name := re.match(r"(\S+) @ git\+", arguments[1]):
                assert name[1] == project["name"]
                continue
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
