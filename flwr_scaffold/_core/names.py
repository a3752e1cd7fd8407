"""Finding an array under a name that a wrapper has changed."""

from collections import defaultdict
from collections.abc import Collection, Iterable

# What torch.compile, Opacus, DataParallel and peft put into the names of a state dict.
_WRAPPERS = "_orig_mod", "_module", "module", "modules_to_save", "default"


def find(
    names: Iterable[str], among: Collection[str], adapters: Iterable[str] = ()
) -> dict[str, str]:
    """For each name, the one in `among` that equals it, or equals it but for wrappers' parts."""
    dropped = {*_WRAPPERS, *adapters}

    def bare(name: str) -> tuple[str, ...]:
        return tuple(part for part in name.split(".") if part not in dropped)

    alike = defaultdict(list)
    for name in among:
        alike[bare(name)].append(name)
    candidates = {name: [name] if name in among else alike[bare(name)] for name in names}
    return {name: found[0] for name, found in candidates.items() if len(found) == 1}
