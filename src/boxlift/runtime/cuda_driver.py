"""The driver that runs kernels on a GPU."""

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from boxlift.core.arrays import ArrayView
from boxlift.core.errors import InputError
from boxlift.core.tiled_map import FILLS, INTERLEAVES, L2_PROMOTIONS, TiledMap
from boxlift.runtime.cuda_device import Function, open_device
from boxlift.runtime.driver import Encode, MapExtents, Start
from boxlift.runtime.geometry import Dims, Geometry
from boxlift.runtime.parameters import Slot
from boxlift.target import limits
from boxlift.target.swizzle import SWIZZLE_SPANS

# On Blackwell, `cuTensorMapEncodeTiled` may set bit 85 of the map of a tensor that spans under 128 KiB, and
# copies through such a map fault now and then. NVIDIA's notes on driver 595.71.05 say to clear the bit.
# CUTLASS does so up to CUDA 13.1, but Triton's pull request 11011 reports the bug with 13.2 and 13.3 too.
# So the driver's version is not asked: clearing a bit that a mended driver leaves clear does no harm.
_SMALL_TENSOR_BYTES = 128 * 1024
_LARGE_TENSOR_BYTE, _LARGE_TENSOR_BIT = divmod(85, 8)

# A CUDA graph holds a dependent launch as edge data, which came with CUDA 12.3. Under an older driver the
# kernel is launched plainly, and its `griddepcontrol.wait` has nothing to wait for.
_EDGE_DATA_VERSION = 12030


class CudaDriver:
    """Queues launches on one GPU, in its primary context, which is also torch's.

    Nothing here waits for the GPU or allocates on it, so once a kernel is loaded its launches can be captured
    in a CUDA graph. Make one for each GPU and keep it: a launcher prepares afresh for each driver it meets.

    Args:
        device_index: The GPU's CUDA index.
        current_stream: Returns the raw handle of the calling thread's stream. It is asked at every launch.

    Raises:
        DriverError: There is no NVIDIA driver or no such GPU, or its chip is not supported.
    """

    emulates: ClassVar[bool] = False

    def __init__(self, device_index: int, current_stream: Callable[[], int]) -> None:
        self._device = open_device(device_index)
        self._current_stream = current_stream
        self.target = self._device.target

    def map_encoder(self, tiled: TiledMap, slot: Slot) -> Encode:
        device, box, base = self._device, tiled.box, ctypes.c_void_p()
        modes = (
            INTERLEAVES.index(box.interleave),
            SWIZZLE_SPANS.index(box.swizzle),
            L2_PROMOTIONS.index(box.l2_promotion),
            FILLS.index(box.fill),
        )
        rank = len(tiled.dims)
        # The strides follow the dims in one array, so that a single call can rewrite both.
        numbers = _array(ctypes.c_uint64, (*tiled.dims, *tiled.stride_bytes, 0))
        write = partial(struct.Struct(f"{rank + len(tiled.stride_bytes)}Q").pack_into, numbers, 0)
        # The arguments are converted here, once, to the forms that ctypes passes on as they are.
        arguments = (
            ctypes.byref(ctypes.c_char.from_buffer(slot.memory)),
            *map(ctypes.c_int.from_param, (int(box.data_type), rank)),
            base,
            *(ctypes.byref(numbers, start * ctypes.sizeof(ctypes.c_uint64)) for start in (0, rank)),
            *(ctypes.byref(_array(ctypes.c_uint32, each)) for each in (box.dims, box.steps)),
            *map(ctypes.c_int.from_param, modes),
        )
        call = device.repeated(device.encode_tiled, arguments)
        has_bug = self.target.has_small_tensor_bug
        clears_bit = has_bug and _span_bytes(tiled) < _SMALL_TENSOR_BYTES

        def encode(address: int, extents: MapExtents = ()) -> None:
            nonlocal clears_bit
            if extents:
                write(*extents)
                clears_bit = has_bug and _span_bytes(tiled.with_extents(extents)) < _SMALL_TENSOR_BYTES
            base.value = address
            if status := call():
                detail = (
                    f" for {replace(tiled, address=address).with_extents(tuple(numbers[: 2 * rank - 1]))}"
                )
                raise device.failure("cuTensorMapEncodeTiled", status, detail)
            if clears_bit:
                slot.memory[_LARGE_TENSOR_BYTE] &= ~(1 << _LARGE_TENSOR_BIT)

        return encode

    def load(self, ptx: str, entry: str, geometry: Geometry, slots: Sequence[Slot]) -> Start:
        function = self._device.function(ptx, entry)
        self._device.in_context(self._opt_in, (function, entry, geometry))
        if geometry.dependent and self._device.call("cuDriverGetVersion") < _EDGE_DATA_VERSION:
            geometry = replace(geometry, dependent=False)
        return _PreparedLaunch(self, function, entry, geometry, slots).start

    def _opt_in(self, function: Function, entry: str, geometry: Geometry) -> None:
        """Opts in to large shared memory and large clusters, if the launch needs them.

        It asks for all the shared memory there is, so that one launch never lowers another's limit.
        """
        device, static, most = self._device, function.static_shared_bytes, self.target.max_shared_bytes
        attribute = device.cuda.CUfunction_attribute
        if static + geometry.shared > most:
            raise InputError(
                f"a block has at most {most} bytes of shared memory on {self.target.name}, "
                f"but the kernel {entry} takes {static} static and {geometry.shared} dynamic"
            )
        if static + geometry.shared > limits.DEFAULT_SHARED_BYTES:
            dynamic = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            device.call("cuFuncSetAttribute", function.handle, dynamic, most - static)
        if geometry.cluster and math.prod(geometry.cluster) > limits.MAX_PORTABLE_CLUSTER_CTAS:
            wide = attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            device.call("cuFuncSetAttribute", function.handle, wide, 1)


class _PreparedLaunch:
    """The arguments of one `cuLaunchKernelEx` call, converted once and kept alive."""

    def __init__(
        self, driver: CudaDriver, function: Function, entry: str, geometry: Geometry, slots: Sequence[Slot]
    ) -> None:
        self._device = driver._device
        self._current_stream = driver._current_stream
        self._detail = f" for the kernel {entry}"
        self._geometry, self._grid = geometry, geometry.grid
        self._stream: int | None = None
        self._config = _launch_config(self._device.cuda, geometry)
        # With a pointer to each parameter, the driver places them itself. A packed buffer would have to
        # guess the offsets that ptxas gave to the 64-byte aligned maps.
        self._slots = slots
        self._table = (ctypes.c_void_p * len(slots))(*(slot.address for slot in slots))
        addresses = (
            self._config.getPtr(),
            int(function.handle),
            ctypes.addressof(self._table) if slots else 0,
            0,
        )
        arguments = tuple(map(ctypes.c_void_p.from_param, addresses))
        self._launch = self._device.repeated(self._device.launch_kernel, arguments)

    def start(self, arrays: Sequence[ArrayView], grid: Dims | None = None) -> None:
        if grid:
            config = self._config
            config.gridDimX, config.gridDimY, config.gridDimZ = self._grid = grid
        stream = self._current_stream()
        if stream != self._stream:
            self._config.hStream = self._device.cuda.CUstream(stream)
            self._stream = stream
        if status := self._launch():
            geometry = replace(self._geometry, grid=self._grid)
            raise self._device.failure("cuLaunchKernelEx", status, f"{self._detail}, {geometry}")


def _launch_config(cuda: Any, geometry: Geometry) -> Any:
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = geometry.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = geometry.block
    config.sharedMemBytes = geometry.shared
    attributes = []
    if geometry.cluster:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        dims = attribute.value.clusterDim
        dims.x, dims.y, dims.z = geometry.cluster
        attributes.append(attribute)
    if geometry.dependent:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        attributes.append(attribute)
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _span_bytes(tiled: TiledMap) -> int:
    """Returns the distance from a tensor's first byte to the end of its last element."""
    outer = zip(tiled.dims[1:], tiled.stride_bytes, strict=True)
    return tiled.dims[0] * tiled.box.data_type.bytes + sum((dim - 1) * stride for dim, stride in outer)


def _array(element_type: Any, values: Sequence[int]) -> Any:
    """Returns a C array that is never empty: cuda.h does not allow null for a rank-1 map's strides."""
    return (element_type * max(len(values), limits.MAX_TMA_RANK))(*values)
