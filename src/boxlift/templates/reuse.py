"""Which results of a launch can overwrite a buffer that the same launch reads for the last time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from boxlift.core.elements import Element
from boxlift.fusion.buffers import Buffer, Derived, OpResult, View
from boxlift.fusion.nest import Nest


def reused_buffers(
    nests: Sequence[Nest], new: Sequence[Derived], dying: Mapping[Buffer, tuple[Element, int]]
) -> dict[Derived, Buffer]:
    """Pairs `new` buffers, which the nests store, with `dying` ones of the same type and number of elements.

    Each element that is overwritten must be read only at the index at which it is stored, by the same nest.
    """
    loads: dict[Buffer, list[tuple[Nest, View]]] = {buffer: [] for buffer in dying}
    for nest in nests:
        for load in nest.loads:
            loads.get(load.buffer, []).append((nest, load))
    reused: dict[Derived, Buffer] = {}
    # The kernel of a `TemplateOp` may read any element of its operands at any time.
    for buffer in (each for each in new if not isinstance(each, OpResult)):
        stores = [(nest, store) for nest in nests for store in nest.stores if store.buffer is buffer]
        # With padded rows, a buffer reaches further than its count of elements.
        reach = 1 + sum(
            (size - 1) * stride for size, stride in zip(buffer.shape, buffer.strides, strict=True)
        )
        for old in dict.fromkeys(load.buffer for nest, _ in stores for load in nest.loads):
            if old not in loads or dying[old] != (buffer.element, reach):
                continue
            moved = [(writer, replace(store, buffer=old)) for writer, store in stores]
            if all(
                (reader is writer and _replaces(store, load, writer)) or not store.may_overlap(load)
                for writer, store in moved
                for reader, load in loads[old]
            ):
                reused[buffer] = old
                del loads[old]
                break
    return reused


def _replaces(store: View, load: View, nest: Nest) -> bool:
    """Whether each element is stored where it was loaded, and no other row of the nest loads it too."""
    return store.coincides(load) and all(store.strides[a] or store.shape[a] == 1 for a in nest.kept)


def changes_nothing(nest: Nest, reused: Mapping[Derived, Buffer]) -> bool:
    """Whether the nest copies a buffer onto itself, as that of a scatter's base may."""
    store = nest.stores[0]
    if not nest.is_copy or not isinstance(store.buffer, Derived) or store.buffer not in reused:
        return False
    return replace(store, buffer=reused[store.buffer]).coincides(nest.loads[0])
