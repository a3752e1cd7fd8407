"""The real `flwr run`: in simulation for each API, and on a real deployment."""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys
import zlib
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from examples.deployment import Deployment
from examples.hospitals import demo
from examples.hospitals.hospitals import records
from examples.launch import Flower, RunFailedError
from examples.sensors.sensors import client_app as sensors
from examples.sensors.sensors import server_app as sensors_server
from flwr_scaffold.testing import InProcessGrid

from .hospitals import in_process

pytestmark = [pytest.mark.engine, pytest.mark.xdist_group("one at a time")]
ROOT = Path(__file__).parents[1]


def check(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_quickstart_beats_fedavg_and_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("STARTED_BY", str(tmp_path))
    folder = tmp_path / 'it\'s "here"'
    printed = check(sys.executable, "-m", "examples.quickstart.demo", "--output", folder, cwd=ROOT)
    scaffold, fedavg = (
        json.loads((folder / name / "accuracy.json").read_text()) for name in ("scaffold", "fedavg")
    )
    # The cohorts are drawn anew in each run, so these leave room.
    assert len(scaffold) == 21 and scaffold[-1] >= 0.75
    assert np.mean(scaffold[-5:]) > np.mean(fedavg[-5:]) + 0.05
    assert "diverging" not in printed
    model = load_file(folder / "scaffold" / "model.safetensors")
    assert set(model) == {"0.weight", "0.bias", "2.weight", "2.bias"}
    assert (folder / "accuracy.png").stat().st_size
    others = set(psutil.process_iter(["environ"])) - {psutil.Process()}
    assert all(str(tmp_path) not in (process.info["environ"] or {}).values() for process in others)


def test_flower_installs_the_package_from_a_git_url_in_a_bare_environment(tmp_path):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "flwr_scaffold", project / "flwr_scaffold")
    for name in "pyproject.toml", "README.md", "LICENSE", ".gitignore":
        shutil.copy(ROOT / name, project)
    git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    check(*git, "init"), check(*git, "add", "."), check(*git, "commit", "-m", "Test")
    requirement = f"flwr-scaffold @ git+{project.as_uri()}"

    # uv comes with Flower. Once this test has filled its cache, it runs offline.
    cache = Path(sys.prefix, "uv-cache")
    filled = (
        cache / f"filled-{zlib.crc32((ROOT / 'pyproject.toml').read_bytes())}-{version('flwr')}"
    )
    settings = {"UV_CACHE_DIR": str(cache), "UV_OFFLINE": str(filled.exists()).lower()}
    settings |= {"UV_NATIVE_TLS": "1", "PYTHONPATH": ""}
    uv, bare = [sys.executable, "-m", "uv"], tmp_path / "bare"
    environment, install = {**os.environ, **settings}, [*uv, "pip", "install", "--python", bare]
    check(*uv, "venv", "--python", sys.executable, bare, env=environment)
    check(*install, f"flwr[simulation]=={version('flwr')}", env=environment)

    app = shutil.copytree(ROOT / "examples" / "sensors", tmp_path / "app")
    listed = (app / "pyproject.toml").read_text().replace('["flwr>', f'["{requirement}", "flwr>')
    (app / "pyproject.toml").write_text(listed)
    with Flower(PATH=f"{bare / 'bin'}{os.pathsep}{os.environ['PATH']}", **settings) as flower:
        del flower.environment["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"]
        log = flower.run(app, {"rounds": 10}, 4)
    assert "flwr-scaffold" in re.search("Installed: .*", log)[0]
    first, last = (float(re.search(rf"round {k}: (\S+)", log)[1]) for k in (0, 10))
    assert last < first / 10

    # A SuperNode installs nothing by itself, so its operator does.
    check(*install, requirement, env=environment)
    check(
        bare / "bin/python", "-c", "import flwr_scaffold.clientapp", cwd=tmp_path, env=environment
    )
    assert list(bare.glob("lib/*/site-packages/flwr_scaffold/py.typed"))
    filled.touch()


def test_the_mod_trains_resumes_and_fails_aloud(tmp_path):
    labels = np.arange(400, dtype=np.uint8) % 4
    images = np.random.default_rng(0).integers(0, 60, (400, 28, 28), np.uint8)
    images[np.arange(400), 7 * labels] = 255  # the bright row gives the label away
    for split in "train", "t10k":
        for kind, array in ("images", images), ("labels", labels):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            path = tmp_path / f"{split}-{kind}-idx{array.ndim}-ubyte.gz"
            path.write_bytes(gzip.compress(header + array.tobytes()))

    config = {"sites": 4, "sites-per-round": 3, "data": str(tmp_path), "output": str(tmp_path)}
    with Flower() as flower:
        app = ROOT / "examples" / "fashion"
        flower.run(app, {**config, "rounds": 4}, 4)
        log = flower.run(app, {**config, "rounds": 10}, 4)
        with pytest.raises(RunFailedError, match="already holds 10 rounds"):
            flower.run(app, {**config, "rounds": 5}, 4)
    assert "Resuming after round 4" in log and "round 10: accuracy 100.0%" in log
    counter = load_file(tmp_path / "scaffold" / "model.safetensors")["1.num_batches_tracked"]
    assert (counter.dtype, counter.shape, counter) == (np.int64, (), 10 * 4)


def test_a_real_deployment_gives_the_same_model_as_one_process(tmp_path):
    random = np.random.default_rng(0)
    for shift, hospital in enumerate(records.HOSPITALS):
        features = records.CENTRE + records.SCALE * random.normal(shift / 4, 1, (20 + shift, 10))
        rest = random.integers(0, 2, (len(features), 4))
        np.savetxt(records.file_of(hospital, tmp_path), np.c_[features, rest], delimiter=",")
    demo.deploy({"rounds": 2, "secure": False, "data": str(tmp_path), "output": str(tmp_path)})
    model = list(json.loads((tmp_path / "model.json").read_text()).values())
    np.testing.assert_allclose(model, in_process(tmp_path, 2), rtol=0, atol=1e-12)
    history = (tmp_path / "state" / "history.jsonl").read_text().splitlines()
    assert [(line["accepted"], line["repaired"]) for line in map(json.loads, history)] == [
        (records.HOSPITALS, [])
    ] * 2


def test_the_mod_and_flowers_own_loop_in_a_real_deployment(tmp_path):
    app = shutil.copytree(ROOT / "examples" / "sensors", tmp_path / "app")
    server = app / "sensors" / "server_app.py"
    source = server.read_text()
    server.write_text(source.replace("strategy.start(", "super(Scaffold, strategy).start("))
    assert server.read_text() != source
    config = {"rounds": 2, "sites": 2, "controls": True}
    with Deployment() as deployment:
        deployment.start_superlink()
        for site in range(2):
            deployment.start_supernode(f"device-{site}", {"partition-id": site})
        deployment.run(app, {**config, "output": str(tmp_path / "deployed")})
    grid = InProcessGrid(sensors.app, 2, {**config, "output": str(tmp_path / "here")})
    grid.serve(sensors_server.app)
    deployed, here = (
        load_file(tmp_path / run / "checkpoint.safetensors") for run in ("deployed", "here")
    )
    np.testing.assert_equal(deployed, here)
