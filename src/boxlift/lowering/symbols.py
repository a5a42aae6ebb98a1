"""Finding things in a module, and naming new ones."""

from collections.abc import Container, Iterator
from itertools import count

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation
from xdsl.traits import SymbolTable


def all_ops(root: Operation) -> list[Operation]:
    """As `root.walk()`, which is several times slower, as it passes each op up through its generators."""
    found = [root]

    def enter(parent: Operation) -> None:
        for region in parent.regions:
            for block in region.blocks:
                op = block.first_op
                while op is not None:
                    found.append(op)
                    if op.regions:
                        enter(op)
                    op = op.next_op

    enter(root)
    return found


def host_ops(root: Operation) -> Iterator[Operation]:
    """Every op inside `root`, without entering a `gpu.module`."""
    for region in root.regions:
        for block in region.blocks:
            for op in block.ops:
                yield op
                if op.regions and op.name != "gpu.module":
                    yield from host_ops(op)


def symbol_name(op: Operation) -> str | None:
    name = op.get_attr_or_prop("sym_name")
    return name.data if isinstance(name, StringAttr) else None


def symbols_of(table: Operation) -> dict[str, Operation]:
    return {name: op for op in table.regions[0].ops if (name := symbol_name(op)) is not None}


def nearest_table(op: Operation) -> Operation:
    """The `gpu.module` or `module` around `op`."""
    table = op.parent_op()
    while table is not None and not table.has_trait(SymbolTable, value_if_unregistered=False):
        table = table.parent_op()
    assert table is not None
    return table


def unique_name(wanted: str, taken: Container[str]) -> str:
    if wanted not in taken:
        return wanted
    return next(name for number in count() if (name := f"{wanted}_{number}") not in taken)
