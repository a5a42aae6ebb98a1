"""The Hopper part of `nvgpu`: mbarriers, TMA and warpgroup matrix products."""

from xdsl.ir import Dialect

from boxlift.dialects.nvgpu import mbarrier, tma, types, warpgroup
from boxlift.dialects.nvgpu.mbarrier import (
    MBarrierArriveExpectTxOp,
    MBarrierArriveNoCompleteOp,
    MBarrierArriveOp,
    MBarrierCreateOp,
    MBarrierGetOp,
    MBarrierInitOp,
    MBarrierInvalOp,
    MBarrierTestWaitOp,
    MBarrierTryWaitParityOp,
)
from boxlift.dialects.nvgpu.tma import (
    TmaAsyncLoadOp,
    TmaAsyncStoreOp,
    TmaCreateDescriptorOp,
    TmaDestroyDescriptorOp,
    TmaFenceDescriptorOp,
    TmaPrefetchDescriptorOp,
)
from boxlift.dialects.nvgpu.types import (
    MBarrierGroupType,
    MBarrierTokenType,
    TensorMapDescriptorType,
    WarpgroupAccumulatorType,
    WarpgroupDescriptorType,
)
from boxlift.dialects.nvgpu.warpgroup import (
    WarpgroupGenerateDescriptorOp,
    WarpgroupMmaInitAccumulatorOp,
    WarpgroupMmaOp,
    WarpgroupMmaStoreOp,
)

__all__ = [
    "NVGPU",
    "MBarrierArriveExpectTxOp",
    "MBarrierArriveNoCompleteOp",
    "MBarrierArriveOp",
    "MBarrierCreateOp",
    "MBarrierGetOp",
    "MBarrierGroupType",
    "MBarrierInitOp",
    "MBarrierInvalOp",
    "MBarrierTestWaitOp",
    "MBarrierTokenType",
    "MBarrierTryWaitParityOp",
    "TensorMapDescriptorType",
    "TmaAsyncLoadOp",
    "TmaAsyncStoreOp",
    "TmaCreateDescriptorOp",
    "TmaDestroyDescriptorOp",
    "TmaFenceDescriptorOp",
    "TmaPrefetchDescriptorOp",
    "WarpgroupAccumulatorType",
    "WarpgroupDescriptorType",
    "WarpgroupGenerateDescriptorOp",
    "WarpgroupMmaInitAccumulatorOp",
    "WarpgroupMmaOp",
    "WarpgroupMmaStoreOp",
]

NVGPU = Dialect("nvgpu", [*mbarrier.OPS, *tma.OPS, *warpgroup.OPS], types.TYPES)
