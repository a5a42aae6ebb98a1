"""The driver for a GPU that holds torch tensors."""

import sys
from functools import cache

from boxlift.runtime.cuda_driver import CudaDriver


@cache
def driver_on_torch_stream(device_index: int) -> CudaDriver:
    """Launches on whatever stream torch has current. Whoever has such a tensor has imported torch."""
    cuda = sys.modules["torch"].cuda
    return CudaDriver(device_index, lambda: cuda.current_stream(device_index).cuda_stream)
