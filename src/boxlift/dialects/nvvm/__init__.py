"""The `nvvm` ops that a Hopper kernel needs, in LLVM 19's syntax. Most are one PTX instruction."""

from xdsl.ir import Dialect

from boxlift.dialects.nvvm import copies, mbarrier, threads, wgmma
from boxlift.dialects.nvvm.copies import CpAsyncBulkCommitGroupOp, CpAsyncBulkWaitGroupOp
from boxlift.dialects.nvvm.threads import ElectSyncOp, FenceMbarrierInitOp, FenceProxyOp
from boxlift.dialects.nvvm.wgmma import WgmmaWaitGroupOp

__all__ = [
    "NVVM",
    "CpAsyncBulkCommitGroupOp",
    "CpAsyncBulkWaitGroupOp",
    "ElectSyncOp",
    "FenceMbarrierInitOp",
    "FenceProxyOp",
    "WgmmaWaitGroupOp",
]

NVVM = Dialect(
    "nvvm",
    [*copies.OPS, *mbarrier.OPS, *threads.OPS, *wgmma.OPS],
    [*threads.ATTRIBUTES, *wgmma.ATTRIBUTES],
)
