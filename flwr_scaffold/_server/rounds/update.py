"""A reply that has passed its checks, and waits to be aggregated."""

from collections.abc import Iterable, Iterator

import numpy as np

from ..._core.algorithm import (
    Arrays,
    NDArray,
    blocks,
    cast_like,
    in_blocks,
    norm,
    sgd_move,
    squared_norm,
    widen,
)
from ..._core.layout import Layout
from ..._core.messages import TrainReply
from ..stored.ledger import Sizes
from ..stored.spill import Spilled, SpillFile
from .requests import TrainRequest

_SMALLEST_NORM = 1e-7


class Update:
    """A site's new control and its y − x, decoded. It can be read any number of times."""

    def __init__(
        self,
        reply: TrainReply,
        request: TrainRequest,
        arrays: dict[str, Arrays],
        squared_control: float,
    ) -> None:
        """`arrays` has four groups: the new "control", its "delta", the "moves" and "buffers"."""
        self.reply, self.request = reply.without_arrays(), request
        self.squared_control = squared_control  # ‖c_i‖²
        self._arrays: dict[str, Arrays] | Spilled = arrays

    def spill(self, file: SpillFile) -> None:
        """Move the arrays to disk, so that memory does not grow with the cohort."""
        if not isinstance(self._arrays, Spilled):
            self._arrays = Spilled(self._arrays, file)

    def read(self, group: str) -> Arrays:
        """One of the four groups of arrays."""
        arrays = self._arrays
        return (arrays.read() if isinstance(arrays, Spilled) else arrays)[group]

    def moves(self) -> dict[str, Iterable[NDArray]]:
        """y − x for each array that was trained, in blocks that are made as they are read."""
        (x, c), explicit = self.request.broadcast.arrays(), self.read("moves")
        delta, control, reply = self.read("delta"), self.read("control"), self.reply

        def derived(name: str) -> Iterator[NDArray]:
            """After plain SGD a site sends no y − x, since that follows from the controls."""
            mean = c[name] if name in c else np.zeros_like(delta[name])
            for change, own, global_ in in_blocks(delta[name], control[name], mean):
                yield sgd_move(change, own, global_, reply.step_sums[name], reply.guard_factor)

        return {
            name: blocks(explicit[name]) if name in explicit else derived(name)
            for name in x
            if name in explicit or name in reply.step_sums
        }

    def rebased(self, x: Arrays, layout: Layout) -> tuple[dict[str, Iterable[NDArray]], Arrays]:
        """The moves and buffers of a late reply, adjusted to the current x.

        If the site has set a weight to 0, its move becomes −x, so that it still ends at 0. A buffer
        that other sites train moves by y − x, like a parameter.
        """
        start, _ = self.request.broadcast.arrays()
        moves, buffers = self.moves(), self.read("buffers")

        def move(name: str) -> Iterator[NDArray]:
            for piece, (old, new) in zip(moves[name], in_blocks(start[name], x[name]), strict=True):
                yield np.where((piece == -old) & (old != 0), -new, piece)

        trained = layout.select(x, "trained").keys() & buffers.keys()
        moved = {name: widen(buffers[name]) - start[name] + x[name] for name in trained}
        return {name: move(name) for name in moves}, buffers | moved

    def drift(self) -> float:
        """‖y − x‖². This takes an extra pass over the arrays."""
        return squared_norm(piece for pieces in self.moves().values() for piece in pieces)

    def buffer_change(self) -> float:
        """The norm of the change in the buffers."""
        pairs = self._comparable_buffers()
        return norm(np.subtract(after, before, dtype=float) for before, after in pairs)

    def starting_norms(self) -> Sizes:
        """The norms, before training, of the trained arrays and of the changed buffers.

        Neither is ever 0, so that a relative change is defined for arrays of zeros too.
        """
        x, _ = self.request.broadcast.arrays()
        trained = norm(widen(x[name]) for name in self.moves())
        buffers = norm(widen(before) for before, _ in self._comparable_buffers())
        return Sizes(max(trained, _SMALLEST_NORM), 0.0, max(buffers, _SMALLEST_NORM))

    def model(self) -> Arrays:
        """y, as the site would have sent it to FedAvg."""
        x, _ = self.request.broadcast.arrays()
        y = x | self.read("buffers")
        for name, pieces in self.moves().items():
            move = np.concatenate([np.zeros(0, x[name].dtype), *pieces]).reshape(x[name].shape)
            y[name] = cast_like(np.asarray(x[name] + move), x[name])
        return {name: y[self.reply.ties.get(name, name)] for name in y}

    def _comparable_buffers(self) -> list[tuple[NDArray, NDArray]]:
        """Each buffer of floats before and after, unless it was resized or was not finite."""
        if not (buffers := self.read("buffers")):
            return []
        x, _ = self.request.broadcast.arrays()
        pairs = ((x[name], y) for name, y in buffers.items() if y.dtype.kind == "f")
        return [
            (old, new) for old, new in pairs if old.shape == new.shape and np.isfinite(old).all()
        ]
