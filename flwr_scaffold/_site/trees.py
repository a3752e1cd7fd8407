"""A tree of gradients: its leaves, and which of the model's arrays each one belongs to."""

import copy
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

from .._core.algorithm import Arrays
from .._core.errors import ScaffoldError, shorten
from .._core.names import find

Key = int | str  # an index into a sequence, or a name
Path = tuple[tuple[int, Key], ...]  # (place in JAX's order, key) at each level of the tree
Shape = tuple[int, ...] | None  # None for a leaf that is None
Shapes = dict[Path, Shape]


def map_leaves(function: Callable[[Path, Any], Any], tree: Any, path: Path = ()) -> Any:
    """A tree of the same structure, with each leaf replaced."""

    def below(place: int, key: Key, child: Any) -> Any:
        return map_leaves(function, child, (*path, (place, key)))

    jax = sys.modules.get("jax")
    is_plain = tree is None or type(tree) in (dict, list, tuple)
    if jax and not is_plain and not jax.tree_util.all_leaves([tree]):  # a class that JAX knows
        children, structure = jax.tree_util.tree_flatten_with_path(tree, lambda it: it is not tree)
        numbered = enumerate(children)
        return structure.unflatten(below(k, _key(key), child) for k, ((key,), child) in numbered)
    if isinstance(tree, Mapping):
        places = {key: place for place, key in enumerate(_sorted(tree))}
        new = {key: below(places[key], _name(key), child) for key, child in tree.items()}
        if isinstance(tree, dict):
            (same_kind := copy.copy(tree)).update(new)
            return same_kind
        return type(tree)(new)  # type: ignore[call-arg]
    is_sequence = isinstance(tree, Sequence) and not isinstance(tree, str | bytes)
    if not is_sequence or (path and _is_numbers(tree)):
        return function(path, tree)
    if hasattr(tree, "_fields"):
        return tree._make(map(below, range(len(tree)), tree._fields, tree))
    return type(tree)([below(index, index, child) for index, child in enumerate(tree)])


def match(leaves: Shapes, model: Arrays) -> dict[Path, str]:
    """The array of each leaf: by name, or else by order, or else by shape alone."""
    shapes = {name: array.shape for name, array in model.items()}
    if by_name := _by_name(leaves, model):
        for path, name in by_name.items():
            if (shape := leaves[path]) is not None and shape != shapes[name]:
                raise _misfit(_shown(path), shape, shapes)
        return by_name
    if len(leaves) != len(model):  # as in JAX, None is then no leaf
        leaves = {path: shape for path, shape in leaves.items() if shape is not None}
        shapes = {name: shape for name, shape in shapes.items() if model[name].dtype.kind == "f"}
    # JAX takes a dict in the order of its sorted keys, and Python in the order of insertion.
    ways = [way for order in (list(leaves), sorted(leaves)) for way in _fits(order, leaves, shapes)]
    first, *others = ways or _by_shape(leaves, shapes)
    for path, other in ((path, other) for other in others for path in first):
        if other[path] != first[path]:
            raise ScaffoldError(
                f"The gradient {_shown(path)!r} could belong to the array {first[path]!r} or to "
                f"{other[path]!r}. Send the arrays under the names that they have in the tree, or "
                "give the gradients as a list in the model's order, with None for any other array."
            )
    return first


def _sorted(keys: Iterable[Any]) -> list[Any]:
    try:
        return sorted(keys)
    except TypeError:  # which JAX would refuse
        return sorted(keys, key=str)


def _name(key: object) -> str:
    """A dict's key as text. In a flattened tree it is a whole path."""
    return ".".join(map(str, key)) if isinstance(key, tuple) else str(key)


def _key(entry: Any) -> Key:
    """The key in one of JAX's path entries."""
    if type(entry).__name__ == "DictKey":
        return _name(entry.key)
    (key,) = (getattr(entry, field) for field in ("name", "idx", "key") if hasattr(entry, field))
    return cast(Key, key)


def _is_numbers(values: Any) -> bool:
    """Whether this is an array that is written as nested lists or tuples."""
    is_list = isinstance(values, list | tuple) and bool(values)
    return is_list and all(type(item) in (int, float) or _is_numbers(item) for item in values)


def _shown(path: Path) -> str:
    return ".".join(str(key) for _, key in path)


def _by_name(leaves: Shapes, model: Arrays) -> dict[Path, str]:
    """Match by name. Ignore what separates the keys, and Flax's "params" and "value"."""

    def plain(name: str) -> str:
        return ".".join(re.findall(r"\w+", name)).removeprefix("params.").removesuffix(".value")

    keys = {path: _shown(path) for path in leaves}
    if all(path and isinstance(path[0][1], str) and key in model for path, key in keys.items()):
        return keys
    if all(isinstance(key, int) for path in leaves for _, key in path):
        return {}
    names = {plain(name): name for name in model}
    found = find(map(plain, keys.values()), names)
    named = {path: names[found[plain(key)]] for path, key in keys.items() if plain(key) in found}
    return named if len(set(named.values())) == len(leaves) and len(names) == len(model) else {}


def _fits(
    order: list[Path], leaves: Shapes, shapes: Mapping[str, Shape]
) -> Iterator[dict[Path, str]]:
    """The earliest and the latest way to find the leaves among the arrays, in this order."""
    for step in 1, -1:
        rest = iter(list(shapes)[::step])
        way = {
            path: next((name for name in rest if leaves[path] in (None, shapes[name])), None)
            for path in order[::step]
        }
        if None not in way.values():
            yield {path: str(name) for path, name in way.items()}


def _by_shape(leaves: Shapes, shapes: Mapping[str, Shape]) -> list[dict[Path, str]]:
    names, counts = defaultdict(list), Counter(leaves.values())
    for name, shape in shapes.items():
        names[shape].append(name)
    for path, shape in leaves.items():
        if shape is not None and len(names[shape]) < counts[shape]:
            raise _misfit(_shown(path), shape, shapes)
    given = {path: names[shape] for path, shape in leaves.items() if shape is not None}
    return [{path: fits[end] for path, fits in given.items()} for end in (0, -1)]


def _misfit(name: str, shape: Sequence[int], shapes: Mapping[str, Shape]) -> ScaffoldError:
    arrays = shorten(", ".join(f"{key!r} {list(form or ())}" for key, form in shapes.items()))
    return ScaffoldError(
        f"The gradient {name!r} {list(shape)} fits none of the model's arrays. Give one gradient "
        f"for each array that is trained, in its shape: {arrays}."
    )
