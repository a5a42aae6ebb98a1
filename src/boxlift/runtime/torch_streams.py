"""The driver for a GPU that holds torch tensors."""

import sys
from functools import cache, partial

from boxlift.runtime.cuda_driver import CudaDriver


@cache
def driver_on_torch_stream(device_index: int) -> CudaDriver:
    """Launches on whatever stream torch has current. Whoever has such a tensor has imported torch."""
    # The public `current_stream` builds an object on each call, and would cost more than the launch.
    return CudaDriver(device_index, partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, device_index))
