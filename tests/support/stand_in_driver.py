"""The sanitizer's stand-in for CUDA, with what tests need to steer and watch it. See `support.stand_in`."""

import re
import struct
import threading
from dataclasses import dataclass, field, replace
from pathlib import Path

from boxlift import emulator
from boxlift.core.errors import UnsupportedError
from boxlift.core.tiled_map import TiledMap
from boxlift.sanitizer.cuda.api import dispatch
from boxlift.sanitizer.cuda.api.registry import Call
from boxlift.sanitizer.cuda.caller import OwnProcess
from boxlift.sanitizer.cuda.stand_in import DRIVER_VERSION, StandIn
from boxlift.sanitizer.cuda.status import Status, require
from boxlift.sanitizer.settings import Settings
from boxlift.target import H100, card_target

ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)
MAP_TAG = b"encoded by the stand-in driver, number "


@dataclass(frozen=True)
class DecodedLaunch:
    entry: str
    device: int
    stream: int
    grid: tuple[int, ...]
    block: tuple[int, ...]
    cluster: tuple[int, ...] | None
    shared: int
    dependent: bool
    parameters: tuple[bytes | TiledMap, ...]
    """The bytes of each `.param`, or for a tensor map the arguments that it was encoded from."""
    ptx: str = field(repr=False)


def cuda_h_allows(tiled: TiledMap) -> bool:
    """The rules as cuda.h words them. They share nothing with boxlift's, which are tested against them."""
    box = tiled.box
    unit, row_bytes = max(box.interleave, 16), box.dims[0] * ELEMENT_BYTES[box.data_type]
    return (
        (box.fill == "zero" or box.data_type >= 6)
        and len(tiled.dims) >= (3 if box.interleave else 1)
        and tiled.address % unit == 0
        and all(stride % unit == 0 and stride < 2**40 for stride in tiled.stride_bytes)
        and all(1 <= dim <= 2**32 for dim in tiled.dims)
        and all(1 <= size <= 256 for size in box.dims)
        and all(1 <= step <= 8 for step in box.steps)
        and (box.interleave > 0 or (row_bytes % 16 == 0 and row_bytes <= (box.swizzle or row_bytes)))
        and (box.interleave != 32 or box.swizzle == 32)
    )


class StandInDriver(StandIn):
    """Two Hopper GPUs, unless a test changes `capabilities`. Their kernels also reach the host's memory."""

    def __init__(self) -> None:
        super().__init__(_Crashes())
        self.name = b"Stand-in GPU"
        self.capabilities = [(9, 0), (9, 0)]
        self.multiprocessors = 132
        self.calls: list[str] = []
        """The name of every call so far, those that the stand-in lacks included."""
        self.launches: list[DecodedLaunch] = []
        self.maps: list[TiledMap] = []
        self.fail: dict[str, int] = {}
        """Calls that are to fail, and the `CUresult` of each."""
        self.runs_kernels = True
        self.crashes: list[Exception] = self.journal
        """Kernel faults and what could not be run. An exception cannot cross the C frames."""
        self.process = OwnProcess(self._answer, DRIVER_VERSION)
        self._stream_handles = {0: 0}

    @property
    def context_stack(self) -> list[int]:
        """The devices whose primary contexts the calling thread has pushed, the current one last."""
        return [context.device for context in self.threads[threading.get_native_id()].contexts]

    def push_contexts(self, *devices: int) -> None:
        self.threads[threading.get_native_id()].contexts += map(self.primary_context, devices)

    def create_stream(self, device: int = 0) -> int:
        with self.lock:
            stream = self.streams.create(self.primary_context(device))
            return self._stream_handles.setdefault(stream.key, self.handle(stream))

    def _answer(self, caller, symbol, words):
        name = Call.of(self, caller, symbol).name
        self.calls.append(name)
        if name == "cuInit":
            self.targets = [
                card_target(each, self.multiprocessors) or replace(H100, compute_capability=each)
                for each in self.capabilities
            ]
        # The sanitizer does not insist on these two, though cuda.h does.
        if name == "cuTensorMapEncodeTiled" and (words[0] % 64 or not self.context_stack):
            return Status.INVALID_VALUE if self.context_stack else Status.INVALID_CONTEXT
        return self.fail.get(name) or dispatch(self, caller, symbol, words)

    def encode_map(self, tensor_map):
        require(cuda_h_allows(tensor_map))
        self.maps.append(tensor_map)
        return (MAP_TAG + b"%d" % (len(self.maps) - 1)).rjust(128, b"\xff")

    def run(self, caller, launch, stream):
        values = tuple(
            self.maps[int(data.split()[-1])] if MAP_TAG in data else data for data in launch.parameters
        )
        module = launch.function.module
        geometry = launch.grid, launch.block, launch.cluster, launch.shared, launch.dependent
        place = module.context.device, self._stream_handles.get(stream, stream)
        self.launches.append(DecodedLaunch(launch.function.name, *place, *geometry, values, module.ptx))
        if self.runs_kernels:
            encoded = (emulator.encode_map(each) if isinstance(each, TiledMap) else each for each in values)
            super().run(caller, replace(launch, parameters=tuple(encoded)), stream)

    def stopped(self, fault):
        self.crashes.append(fault)
        self.fault = Status.LAUNCH_FAILED

    def reachable(self, launch):
        """A block of `cuMemAlloc` has exact bounds. Any other address gets its run of writable pages."""
        words = (struct.unpack_from("Q", data)[0] for data in launch.parameters if len(data) in (8, 128))
        addresses = [address for address in words if not self.memory.find(address)]
        runs: list[range] = []
        for start, stop in re.findall(r"^(\w+)-(\w+) rw", Path("/proc/self/maps").read_text(), re.MULTILINE):
            joins = runs and runs[-1].stop == int(start, 16)
            runs.append(range(runs.pop().start if joins else int(start, 16), int(stop, 16)))
        return [run for run in runs if any(address in run for address in addresses)]


class _Crashes(list):
    """Takes the place of a session's journal."""

    settings = Settings()

    def note_unchecked(self, reason):
        self.append(UnsupportedError(reason))

    def note_call(self, finding):
        self.append(AssertionError(finding))
