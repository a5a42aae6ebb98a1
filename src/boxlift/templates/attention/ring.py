"""A ring of stages whose users pass in how many have gone before.

`bl.Pipeline` keeps a stage and a parity for each of its calls. Attention's three rings follow from two
counters instead, which leaves a consumer six more registers. The backward's follows from one.
"""

from collections.abc import Sequence

from boxlift import language as bl


def publish_barriers() -> None:
    """Lets all threads and all copies use the mbarriers that the block's first thread has initialized."""
    with bl.one_thread():
        bl.mbarrier.fence_init()
    bl.sync_threads()


class Ring:
    """The whole block makes it, and then calls `publish_barriers`. Every `number` is a u32 from 0 up."""

    def __init__(self, tiles: Sequence[bl.Tile], stages: int, consumer_warps: int) -> None:
        """Each of `tiles` has the stages along its first axis, unless there is only one."""
        self._stages, self._bytes = stages, sum(each.bytes for each in tiles) // stages
        self._full, self._empty = bl.mbarrier.create(stages), bl.mbarrier.create(stages)
        with bl.one_thread():
            self._full.init(arrivals=1)
            self._empty.init(arrivals=consumer_warps)

    def stage(self, number: bl.Value) -> bl.Value | int:
        return (number % self._stages).cast(bl.i32) if self._stages > 1 else 0

    def acquire(self, number: bl.Value) -> bl.mbarrier.Barrier:
        """Waits until the stage is empty, and gives the barrier that its loads report to."""
        self.wait_empty(number)
        return self.expect_loads(number)

    def wait_empty(self, number: bl.Value) -> None:
        # On a new barrier, a wait for parity 1 passes at once.
        self._empty[self.stage(number)].wait(parity=number // self._stages + 1)

    def expect_loads(self, number: bl.Value) -> bl.mbarrier.Barrier:
        full = self._full[self.stage(number)]
        full.arrive_expect_tx(self._bytes)
        return full

    def wait(self, number: bl.Value) -> None:
        self._full[self.stage(number)].wait(parity=number // self._stages)

    def release(self, number: bl.Value) -> None:
        """Follows a wait for the wgmmas that read the stage, which brings the warp together."""
        with bl.when(bl.lane_index() == 0):
            self._empty[self.stage(number)].arrive()
