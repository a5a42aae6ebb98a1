"""Memory spaces, under MLIR's two spellings: NVVM's number, or `#gpu.address_space`."""

from enum import IntEnum
from typing import ClassVar

from xdsl.dialects.builtin import IntegerAttr, NoneAttr
from xdsl.ir import Attribute
from xdsl.irdl import irdl_attr_definition

from boxlift.dialects.definitions import BracketedChoice


class Space(IntEnum):
    """Address spaces of LLVM's NVPTX target."""

    GENERIC = 0
    GLOBAL = 1
    SHARED = 3
    CONSTANT = 4
    LOCAL = 5
    CLUSTER = 7


_NAMED = {"global": Space.GLOBAL, "workgroup": Space.SHARED, "private": Space.LOCAL}


@irdl_attr_definition
class AddressSpaceAttr(BracketedChoice):
    name = "gpu.address_space"
    CHOICES: ClassVar = tuple(_NAMED)


WORKGROUP = AddressSpaceAttr("workgroup")


def space_number(memory_space: Attribute) -> int | None:
    """None if the attribute names no address space."""
    match memory_space:
        case NoneAttr():
            return int(Space.GENERIC)
        case IntegerAttr():
            return int(memory_space.value.data)
        case AddressSpaceAttr():
            return int(_NAMED[memory_space.data])
    return None


def is_shared(memory_space: Attribute) -> bool:
    return space_number(memory_space) == Space.SHARED
