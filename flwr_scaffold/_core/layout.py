"""The role of each of the model's arrays."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Literal

import numpy as np
from pydantic import BaseModel

from .algorithm import Arrays

Role = Literal["trained", "buffer", "frozen", "tied"]


class Layout(BaseModel):
    """Each array's role: trained, a buffer, frozen, or tied to another array.

    A site that is given the model declares the roles when it enrols. A site under the mod knows
    them only after training, so there every array starts as a buffer and the roles are learnt.
    """

    roles: dict[str, Role]  # in the server's order
    ties: dict[str, str] = {}  # a tied name → the name that its values travel under
    declared: bool = True

    @classmethod
    def unknown(cls, names: Iterable[str]) -> "Layout":
        """The layout of a model that no site has described yet."""
        return cls(roles=dict.fromkeys(names, "buffer"), declared=False)

    def learn(self, trained: Collection[str]) -> None:
        """Note that a site has trained these arrays."""
        for name in trained:
            self.ties.pop(name, None)
            self.roles[name] = "trained"

    def retie(self, votes: "TieVotes", model: Arrays) -> None:
        """Update the ties. The mod infers them from equal values, so all sites must agree."""
        if self.declared:
            return
        for name, first in (votes.proposed | self.ties).items():
            equal = name in self.ties or np.array_equal(model[name], model[first])
            if equal and self.roles[name] != "trained" and votes.is_unanimous(name, first):
                self.roles[name], self.ties[name] = "tied", first
            elif self.ties.pop(name, None) is not None:
                self.roles[name] = "buffer"

    def select(self, arrays: Arrays, *roles: Role) -> Arrays:
        """The arrays that have one of the roles, in the server's order."""
        return {name: arrays[name] for name, role in self.roles.items() if role in roles}

    def tie(self, arrays: Arrays) -> Arrays:
        """The whole model, in order, with each tied name given the array that it is tied to."""
        return {name: arrays[self.ties.get(name, name)] for name in self.roles}


class TieVotes:
    """Which arrays the replies of one round have changed, and which they have tied."""

    def __init__(self) -> None:
        self.proposed: dict[str, str] = {}
        self._changes: Counter[str] = Counter()
        self._votes: Counter[tuple[str, str]] = Counter()

    def add(self, changed: Iterable[str], ties: dict[str, str]) -> None:
        self.proposed |= ties
        self._changes.update({*changed, *ties})
        self._votes.update(ties.items())

    def is_unanimous(self, name: str, first: str) -> bool:
        """Whether each reply that changed one of the two has tied them."""
        return self._votes[name, first] == self._changes[name] == self._changes[first]


def is_positional(names: Iterable[str]) -> bool:
    """Whether the names are "0", "1" and so on, as Flower calls arrays that come in a list."""
    return all(name == str(index) for index, name in enumerate(names))


def may_become(shape: tuple[int, ...], new: tuple[int, ...]) -> bool:
    """Whether a buffer may go from one shape to another.

    Quantisation-aware training starts some vectors with one value or none, and resizes them later.
    """
    return shape == new or (shape in ((0,), (1,)) and len(new) == 1)
