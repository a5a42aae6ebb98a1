"""Orders a graph's tasks for a low peak of memory, and lets regions share launches where that keeps it."""

import heapq
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

from torch import fx

from boxlift.pytorch.graph.grouping import merged
from boxlift.pytorch.graph.storage import storage_owner
from boxlift.pytorch.graph.tasks import Task, size_bytes

PEAK_SLACK_BYTES = 1 << 20
"""How far the peak may rise so that regions can share launches."""
_MAX_MOVES = 16
_MOVED_BUFFERS = 8


def order(tasks: Sequence[Task], freeable: Container[fx.Node]) -> list[Task]:
    """The tasks in the order in which to run them. The `freeable` placeholders die after their last use."""
    memory = _Memory(tasks, freeable)
    on_demand = _on_demand(tasks)
    best = min(_freeing_first(on_demand, memory), on_demand, key=lambda each: max(memory.profile(each)))
    return merged(_sharing_launches(_with_lower_peak(best, memory), memory))


class _Memory:
    """What each task allocates, and which tasks keep each buffer alive."""

    def __init__(self, tasks: Sequence[Task], freeable: Container[fx.Node]) -> None:
        self.readers: dict[fx.Node, set[Task]] = defaultdict(set)
        for task in tasks:
            for node in task.reads:
                self.readers[storage_owner(node)].add(task)
        self.sizes = {node: size_bytes(node) for node in self.readers if node in freeable}
        self.allocated = {}
        for task in tasks:
            # An updated input stands in for the value that the same task writes to it.
            written = {
                node.args[1] for node in task.results if task.device and storage_owner(node) is not node
            }
            own = {
                node: size_bytes(node)
                for node in task.results
                if node in self.readers and node not in written
            }
            self.sizes |= own
            self.allocated[task] = sum(own.values())

    def profile(self, tasks: Sequence[Task]) -> list[int]:
        """The bytes that are alive while each task runs, counted from those alive at the start."""
        times = {task: time for time, task in enumerate(tasks)}
        freed = [0] * len(tasks)
        for node, size in self.sizes.items():
            freed[max(map(times.__getitem__, self.readers[node]))] += size
        alive, profile = 0, []
        for task, size in zip(tasks, freed, strict=True):
            profile.append(alive + self.allocated[task])
            alive = profile[-1] - size
        return profile


def _on_demand(tasks: Sequence[Task]) -> list[Task]:
    """PyTorch's ops in the graph's order, each after whatever it still waits for."""
    done: dict[Task, None] = {}
    roots = [task for task in tasks if task.device is None or task.has_effects]
    stack = [(task, False) for task in sorted(roots, key=lambda task: -task.position)]
    while stack:
        task, is_ready = stack.pop()
        if is_ready:
            done[task] = None
        elif task not in done:
            waited = sorted(task.waits_for, key=lambda task: -task.position)
            stack += [(task, True), *((other, False) for other in waited)]
    return list(done)


def _freeing_first(tasks: Sequence[Task], memory: _Memory) -> list[Task]:
    """The same order, except that a task runs as soon as it frees as much as it allocates."""
    numbers = {task: number for number, task in enumerate(tasks)}
    waiting = {task: len(task.waits_for) for task in tasks}
    successors = defaultdict(list)
    for task in tasks:
        for other in task.waits_for:
            successors[other].append(task)
    readers = {node: set(memory.readers[node]) for node in memory.sizes}
    growth = dict(memory.allocated)
    ready: list[tuple[bool, int]] = []

    def offer(task: Task) -> None:
        if not waiting[task]:
            heapq.heappush(ready, (growth[task] > 0 or task.has_effects, numbers[task]))

    def note_last_reader(node: fx.Node) -> None:
        if len(readers[node]) == 1:
            (last,) = readers[node]
            growth[last] -= memory.sizes[node]
            offer(last)

    for node in readers:
        note_last_reader(node)
    for task in tasks:
        offer(task)
    done: dict[Task, None] = {}
    while ready:
        if (task := tasks[heapq.heappop(ready)[1]]) in done:
            continue
        done[task] = None
        for node in {storage_owner(node) for node in task.reads} & readers.keys():
            readers[node].remove(task)
            note_last_reader(node)
        for other in successors[task]:
            waiting[other] -= 1
            offer(other)
    return list(done)


def _with_lower_peak(tasks: list[Task], memory: _Memory) -> list[Task]:
    """Moves tasks across the time of the peak, for as long as that lowers it."""
    profile = memory.profile(tasks)
    for _ in range(_MAX_MOVES):
        moves = _moves_across(tasks, profile.index(max(profile)), memory)
        moved = min(moves, key=lambda each: max(memory.profile(each)), default=tasks)
        if max(lower := memory.profile(moved)) > max(profile) - PEAK_SLACK_BYTES:
            break
        tasks, profile = moved, lower
    return tasks


def _moves_across(tasks: list[Task], time: int, memory: _Memory) -> Iterator[list[Task]]:
    """Orders in which one of the largest buffers alive at `time` dies before it, or is made after it."""
    before, peak, after = tasks[:time], tasks[time], tasks[time + 1 :]
    makers, later = {node: task for task in before for node in task.results}, set(after)
    alive = (
        node
        for node, size in memory.sizes.items()
        if size > PEAK_SLACK_BYTES and (node in makers or node.op == "placeholder")
        if not later.isdisjoint(memory.readers[node])
    )
    for node in heapq.nlargest(_MOVED_BUFFERS, alive, key=memory.sizes.__getitem__):
        early = memory.readers[node] & later
        for task in reversed(after):
            early |= task.waits_for if task in early else set()
        if peak not in early:
            yield [*before, *sorted([peak, *after], key=lambda task: task not in early)]
        if node in makers:
            late = {makers[node]}
            for task in (*before, peak):
                late |= set() if late.isdisjoint(task.waits_for) else {task}
            if peak not in late:
                yield [*sorted([*before, peak], key=late.__contains__), *after]


def _sharing_launches(tasks: Sequence[Task], memory: _Memory) -> list[list[Task]]:
    """Moves each region up into the one before it, if it can run there and the peak stays as it is."""
    profile = memory.profile(tasks)
    limit = max(profile) + PEAK_SLACK_BYTES
    groups: list[list[Task]] = []
    group_of: dict[Task, int] = {}
    open_group = start = None
    for time, task in enumerate(tasks):
        size = memory.allocated[task]
        if (
            task.device
            and open_group is not None
            and groups[open_group][0].device == task.device
            and all(group_of[other] <= open_group for other in task.waits_for)
            and all(group_of[other] < open_group for other in task.apart_from)
            and (not size or max(profile[start:time]) + size <= limit)
        ):
            if size:
                profile[start:time] = [alive + size for alive in profile[start:time]]
            group_of[task] = open_group
            groups[open_group].append(task)
            continue
        group_of[task] = len(groups)
        groups.append([task])
        if task.device:
            open_group, start = group_of[task], time
    return groups
