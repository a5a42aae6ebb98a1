"""Device memory through the bare driver API, so that one test body serves a card and the stand-in."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pytest
from support.stand_in import has_real_driver

from boxlift.runtime import CudaDriver
from boxlift.runtime.cuda_device import open_device


def require_card() -> None:
    """Skips the calling test unless device 0 is an sm_90 card."""
    if sys.platform != "linux" or not has_real_driver():
        pytest.skip("needs an sm_90 card, and no NVIDIA driver is installed")
    from cuda.bindings import driver

    # Asked of the driver directly: a DriverError from boxlift on a good card must fail, not skip.
    if driver.cuInit(0)[0]:
        pytest.skip("needs an sm_90 card, and the driver sees no GPU")
    attribute, device = driver.CUdevice_attribute, driver.cuDeviceGet(0)[1]
    major = driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)[1]
    if major != 9:
        pytest.skip(f"needs an sm_90 card, and device 0 has compute capability {major}.x")


def default_stream_driver() -> CudaDriver:
    return CudaDriver(0, lambda: 0)


def call(name: str, *arguments: object):
    device = open_device(0)
    return device.in_context(device.call, (name, *arguments))


class DeviceArray:
    """A copy of a contiguous array on device 0, at a 256-byte boundary."""

    def __init__(self, array: np.ndarray) -> None:
        self._like = array
        self._pointer = call("cuMemAlloc", array.nbytes)
        call("cuMemcpyHtoD", self._pointer, array.ctypes.data, array.nbytes)

    def data_ptr(self) -> int:
        return int(self._pointer)

    def read(self) -> np.ndarray:
        call("cuCtxSynchronize")
        array = np.empty_like(self._like)
        call("cuMemcpyDtoH", array.ctypes.data, self._pointer, array.nbytes)
        return array

    def free(self) -> None:
        call("cuMemFree", self._pointer)


@contextmanager
def on_device(values: list) -> Iterator[list]:
    """`values`, with each array copied to the device."""
    copies = [DeviceArray(value) if isinstance(value, np.ndarray) else value for value in values]
    yield copies
    # After an error the context may be dead, and freeing would only hide the first failure.
    for copy in copies:
        if isinstance(copy, DeviceArray):
            copy.free()
