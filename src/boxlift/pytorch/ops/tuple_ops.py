"""The rule for an op that gives a tuple of tensors, which one template's kernels compute together."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch import fx

from boxlift.fusion.buffers import Derived
from boxlift.pytorch.nodes import fake
from boxlift.pytorch.ops.building import Bindings


@dataclass(frozen=True)
class TupleRule(ABC):
    """The op's `getitem`s stand for its results. They have no rules, and go wherever the op goes."""

    name: str

    @property
    @abstractmethod
    def computed(self) -> Collection[int]:
        """The numbers of the results that it can give. Any other means nothing, as an unused seed does."""

    @property
    def is_optional(self) -> bool:
        """Whether PyTorch has a good kernel for the op, which runs unless ours is known to be faster."""
        return True

    @property
    def takes_host_scalars(self) -> bool:
        """Whether an operand may be a 0-d tensor on the CPU, which a kernel on a GPU gets as a number."""
        return False

    def inlines(self, operand: fx.Node) -> bool:
        """Whether `build` may see through this cheap node, so that it need not be stored."""
        return False

    @abstractmethod
    def build(self, bindings: Bindings) -> Mapping[int, Derived]:
        """The buffer of each result, by its number."""


def results_of(node: fx.Node) -> list[fx.Node]:
    """The nodes that hold what an op computes: itself, or the `getitem`s of its tuple."""
    return [each for each in (node, *getitems_of(node)) if not isinstance(fake(each), tuple | list)]


def getitems_of(node: fx.Node) -> list[fx.Node]:
    """The nodes that take apart an op's tuple, and any tuple within it."""
    users = (user for user in node.users if user.target is operator.getitem)
    return [each for user in users for each in (user, *getitems_of(user))]


def result_number(result: fx.Node) -> int:
    """A result's position in its op's tuple. A tuple within that counts on from its own position."""
    source, position = result.args
    assert isinstance(source, fx.Node) and isinstance(position, int)
    return position + (result_number(source) if source.target is operator.getitem else 0)


def maker_of(node: fx.Node) -> fx.Node:
    """The inverse of `results_of`."""
    return maker_of(node.all_input_nodes[0]) if node.target is operator.getitem else node
