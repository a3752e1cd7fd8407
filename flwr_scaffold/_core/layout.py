"""The part that each of the model's arrays plays."""

from collections.abc import Collection, Iterable
from typing import Literal

from pydantic import BaseModel

from .algorithm import Arrays

Role = Literal["trained", "buffer", "frozen", "tied"]


class Layout(BaseModel):
    """Each array's role: trained, a buffer, frozen, or tied to another array.

    A site that is given the model declares this at enrolment. A site under the mod knows it only
    after training, so a federation of those starts with every array a buffer, and learns the rest.
    """

    roles: dict[str, Role]  # in the server's order
    ties: dict[str, str] = {}  # a tied name → the name that its values travel under
    declared: bool = True

    @classmethod
    def unknown(cls, names: Iterable[str]) -> "Layout":
        """The layout of a model that no site has described yet."""
        return cls(roles=dict.fromkeys(names, "buffer"), declared=False)

    def learn(self, trained: Collection[str], buffers: Iterable[str], ties: dict[str, str]) -> None:
        """The mod sees a tie by its values alone, so one holds until a reply shows otherwise."""
        for name in [*trained, *buffers]:
            if self.ties.pop(name, None) is not None:
                self.roles[name] = "buffer"
        self.roles.update(dict.fromkeys(trained, "trained"))
        self.roles.update(dict.fromkeys(ties, "tied"))
        self.ties |= ties

    def select(self, arrays: Arrays, *roles: Role) -> Arrays:
        """The arrays that have one of the roles, in the server's order."""
        return {name: arrays[name] for name, role in self.roles.items() if role in roles}

    def tie(self, arrays: Arrays) -> Arrays:
        """The whole model, in order, with each tied array the one that it is tied to."""
        return {name: arrays[self.ties.get(name, name)] for name in self.roles}


def is_positional(names: Iterable[str]) -> bool:
    """Whether these are the stand-ins that Flower gives to arrays that have lost their names."""
    return all(name == str(index) for index, name in enumerate(names))
