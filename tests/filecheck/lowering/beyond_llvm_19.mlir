// LLVM 19 lacks these ops, but takes what they lower to.
// RUN: boxlift opt %s | SYNTAX
// RUN: boxlift opt %s --convert-nvgpu-to-nvvm

!b = !nvgpu.mbarrier.group<memorySpace = 3, num_barriers = 2>
!map = !nvgpu.tensormap.descriptor<tensor = memref<4xf32, 3>, swizzle = none, l2promo = none, oob = zero, interleave = none>

func.func @f(%b: !b, %m: !map, %i: index) -> i32 {
  // SYNTAX: nvgpu.tma.fence.descriptor %m : <tensor
  // CHECK: llvm.inline_asm has_side_effects "fence.proxy.tensormap::generic.acquire.sys [$0], 128;"
  nvgpu.tma.fence.descriptor %m : !map
  // SYNTAX-NEXT: nvgpu.tma.destroy.descriptor %m : <tensor
  // CHECK: llvm.call @mgpuMemFree(
  nvgpu.tma.destroy.descriptor %m : !map
  // SYNTAX-NEXT: nvgpu.mbarrier.inval %b[%i] : <memorySpace
  // CHECK: nvvm.mbarrier.inval.shared
  nvgpu.mbarrier.inval %b[%i] : !b
  // SYNTAX-NEXT: %address = nvgpu.mbarrier.get %b[%i] : <{{.*}}> -> i32
  // CHECK: llvm.ptrtoint %{{.+}} : !llvm.ptr<3> to i32
  %address = nvgpu.mbarrier.get %b[%i] : !b -> i32
  return %address : i32
}
