"""A block mask as the plans of the forward and of the backward hold it."""

from dataclasses import dataclass

from boxlift.templates.attention.problem import QUERY, BlockMask
from boxlift.templates.attention.transfers import by_pointer, transfers_in
from boxlift.templates.operands import Argument, Transfer


@dataclass(frozen=True)
class BlockMaskPlan:
    queries: int
    keys: int
    lists: tuple[Transfer, ...]
    """The counts and the indices of the partial blocks, and then those of the full ones, if any."""

    def size(self, axis: int) -> int:
        """A block's extent along `QUERY` or `KEY`."""
        return self.queries if axis == QUERY else self.keys


def plan_block_mask(blocks: BlockMask | None) -> tuple[BlockMaskPlan | None, list[Argument]]:
    """The mask as a kernel's plan holds it, and the arguments for its lists."""
    if blocks is None:
        return None, []
    lists = [by_pointer(view, reason="one number for each step") for view in blocks.views]
    return BlockMaskPlan(blocks.queries, blocks.keys, transfers_in(lists)), lists
