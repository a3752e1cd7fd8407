"""Real `flwr run`s on a private, loopback-only Flower that leaves no process behind."""

import argparse
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import psutil
import tomli_w


class RunFailedError(RuntimeError):
    pass


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Flower:
    """A Flower home of its own. Every process that is started in it ends with the `with` block."""

    connection = "local"

    def __init__(self, **environment: str) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="flwr-", ignore_cleanup_errors=True)
        self.home, self.port = Path(self._scratch.name), free_port()
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks cloud addresses
        self.connect({"address": ":local:"})
        self.environment = {
            "HF_HOME": str(Path.home() / ".cache/huggingface"),
            **os.environ,
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "HOME": str(self.home),
            "FLWR_HOME": str(self.home),
            "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(self.port),
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_TELEMETRY_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "PYTHONUNBUFFERED": "1",
            **environment,
        }

    def __enter__(self):
        self._on_term = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        return self

    def __exit__(self, *_) -> None:
        for _attempt in range(10):  # a dying process may have just started another
            if not (processes := self.processes()):
                break
            kill(processes)
        self._scratch.cleanup()
        signal.signal(signal.SIGTERM, self._on_term)

    def connect(self, connection: dict) -> None:
        config = {"superlink": {"default": self.connection, self.connection: connection}}
        (self.home / "config.toml").write_text(tomli_w.dumps(config))

    def processes(self) -> set[psutil.Process]:
        """Flower's daemons detach, so they are known by the home that they inherit."""
        started = set()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("FLWR_HOME") == str(self.home):
                    started |= {process, *process.children(recursive=True)}
        return started

    def spawn(self, command: list, **streams) -> subprocess.Popen:
        return subprocess.Popen(command, cwd=self.home, env=self.environment, **streams)

    def flwr(self, *arguments) -> dict:
        command = ["flwr", *map(str, arguments), self.connection, "--format", "json"]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        if done.returncode or not (answer := json.loads(done.stdout))["success"]:
            raise RunFailedError(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
        return answer

    def run(self, app: Path, config: dict, nodes: int | None = None, on_line=None) -> str:
        """Run an app to its end, on `nodes` simulated SuperNodes if given, and return its log."""
        (self.home / "run.toml").write_text(tomli_w.dumps(config), encoding="utf-8")
        command = ["flwr", "run", app.resolve(), self.connection, "--stream"]
        command += ["--run-config", self.home / "run.toml"] if config else []
        if nodes:
            command += [
                "--federation-config",
                f"num-supernodes={nodes} client-resources-num-cpus=1",
            ]
        lines, pipe = [], {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with self.spawn(command, encoding="utf-8", **pipe) as process:
            try:
                for line in process.stdout:
                    lines.append(re.sub(r"\x1b\[[0-9;]*m", "", line).rstrip())
                    if on_line:
                        on_line(lines[-1])
            except BaseException:
                process.kill()
                raise
        # `flwr run` exits with 0 when the run fails.
        runs = [] if process.returncode else self.flwr("list")["runs"]
        if (
            not runs
            or max(runs, key=lambda run: run["pending-at"])["status"] != "finished:completed"
        ):
            raise RunFailedError("\n".join(["The run failed. Its log ends:", *lines[-25:]]))
        return "\n".join(lines)


def kill(processes) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=2)


def show(pattern: str, prefix: str = ""):
    """An `on_line` that prints the lines that match, and SCAFFOLD's warnings."""
    wanted = re.compile(rf"{pattern}|WARNING.*(?:[Ss]ite|diverg|Nothing was)")
    return lambda line: wanted.search(line) and print(prefix + line, flush=True)


def parse_config(app: Path, description: str, without=(), **switches: str) -> dict:
    """Read the command line, which has a flag for each key of the app's run config."""
    project = tomllib.loads((app / "pyproject.toml").read_text(encoding="utf-8"))
    parser = argparse.ArgumentParser(f"examples/run {app.name}", description=description)
    for name, default in project["tool"]["flwr"]["app"]["config"].items():
        how = {"type": type(default)}
        if isinstance(default, bool):
            how = {"action": argparse.BooleanOptionalAction}
        elif name in ("data", "output"):  # an app does not run in the caller's folder
            how = {"type": lambda path: path and str(Path(path).resolve())}
            default = f"results/{app.name}" if name == "output" else default
        if name not in without:
            parser.add_argument(f"--{name}", dest=name, default=default, help=f"[{default}]", **how)
    for name, meaning in switches.items():
        parser.add_argument(f"--{name}", action="store_true", help=meaning)
    return vars(parser.parse_args())


def demonstrate(main) -> None:
    try:
        main()
    except RunFailedError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
