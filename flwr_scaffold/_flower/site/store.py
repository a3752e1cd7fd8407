"""Where a site keeps things: a folder for each run and site, or else ``Context.state``."""

import copy
import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path

from flwr.app import ConfigRecord, Context

from ..._core import storage
from ..._core.algorithm import Arrays
from ..._core.errors import ScaffoldError
from ..._core.messages import LONGEST_SITE_ID
from ..._site.state import SiteState, load_state
from ..wire import packets

StateDir = str | PathLike[str] | None

KEY = "flwr-scaffold"  # the keys of our records in Context.state start with it

# A SuperNode is known to keep 100 MB of Context.state, and drops 200 MB without a word.
LARGEST_CONTEXT = 100e6  # bytes
_CONTEXT_LIMIT = 64 * 2**20  # bytes. We add no records that would take it past this.


def read_site_state(context: Context, state_dir: StateDir = None) -> SiteState | None:
    """What this site has stored in this run, if anything. Give the ``state_dir`` it trains with."""
    return copy.deepcopy(load_state(SiteStore(context, state_dir)))  # a copy outlasts the file


class SiteStore:
    """One site's `Store` in one run."""

    def __init__(self, context: Context, state_dir: StateDir, run: str | None = None) -> None:
        self.site, self.folder = site_id(context), site_folder(context, state_dir, run)
        self._context = context

    def read(self, name: str) -> tuple[dict[str, Arrays], str] | None:
        if self.folder:
            path = self.folder / f"{name}.safetensors"
            return storage.read(path, mapped=True) if path.exists() else None
        records, key = self._context.state, _key(name)
        if not (header := records.config_records.get(key)):
            return None
        storage.check_format(header["format"], "Context.state")
        arrays = packets.from_record(records.array_records[key + ".arrays"])
        return storage.unflatten(arrays), str(header["facts"])

    def write(self, name: str, groups: dict[str, Arrays], metadata: str) -> None:
        if self.folder:
            storage.sweep(self.folder)
            storage.write(self.folder / f"{name}.safetensors", groups, metadata)
            return
        records, key = self._context.state, _key(name)
        records.pop(key, None)
        records.pop(key + ".arrays", None)
        for kept in groups, {"control": groups["control"]}:  # the anchors give way first
            arrays = storage.flatten(kept)
            size = packets.size(records) + sum(array.nbytes for array in arrays.values())
            if size <= _CONTEXT_LIMIT:
                records[key] = ConfigRecord({"format": storage.FILE_FORMAT, "facts": metadata})
                records[key + ".arrays"] = packets.to_record(arrays)
                return
        raise ScaffoldError(
            f"{size / 1e6:.0f} MB is more than Context.state can be trusted with. "
            "Give the site a state_dir."
        )

    def before_resumes(self, run_id: str) -> Iterator["SiteStore"]:
        """The site's stores in the earlier Flower runs that had this run id of ours."""
        if not self.folder:
            return
        for folder in set(self.folder.parent.parent.glob(f"*/{self.folder.name}")) - {self.folder}:
            with suppress(ScaffoldError):  # another run's damage is no reason to stop this one
                if remembered_run_id(folder) == run_id:
                    (earlier := copy.copy(self)).folder = folder
                    yield earlier


def remembered_run_id(folder: Path | None, named: str = "") -> str:
    """Our run id. An evaluation does not name it, so it is kept in the folder of Flower's run."""
    if not folder:
        return named
    path = folder / "series.safetensors"
    stored: str = json.loads(storage.read(path)[1])["series"] if path.exists() else ""
    if named and named != stored:
        with suppress(ScaffoldError):  # a site that cannot write still trains
            storage.write(path, {}, json.dumps({"series": named}), durable=True)
    return named or stored


def _key(name: str) -> str:
    return KEY if name == "state" else f"{KEY}.{name}"


def site_folder(context: Context, state_dir: StateDir, run: str | None = None) -> Path | None:
    """The site's folder in a run, by default Flower's, if it has a `state_dir`."""
    if not (root := state_dir or str(context.node_config.get("state-dir", ""))):
        return None
    name = hashlib.sha256(site_id(context).encode()).hexdigest()[:32]  # an id is no safe path
    return Path(root).expanduser() / f"run-{run or context.run_id}" / f"site-{name}"


def site_id(context: Context) -> str:
    site = str(context.node_config.get("site-id", context.node_config.get("partition-id", "")))
    if not 0 < len(site) <= LONGEST_SITE_ID:
        raise ScaffoldError(
            f"This node needs a site id of 1 to {LONGEST_SITE_ID:,} characters, which stays the "
            """same across restarts: flower-supernode --node-config 'site-id="north"'."""
        )
    return site
