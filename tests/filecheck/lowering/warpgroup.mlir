// RUN: boxlift opt %s --convert-nvgpu-to-nvvm

!a = memref<128x32xbf16, 3>
!b = memref<32x8xbf16, 3>
!map = !nvgpu.tensormap.descriptor<tensor = memref<64x64xbf16, 3>, swizzle = swizzle_128b, l2promo = none, oob = zero, interleave = none>
!sums = !nvgpu.warpgroup.accumulator<fragmented = vector<128x8xf32>>

func.func @product(%tile: !a, %m: !map, %b: !nvgpu.warpgroup.descriptor<tensor = !b>, %out: memref<128x8xf32>) {
  // In 16s of bytes, eight rows are 64 and one box is 512. They go to bits 32 and 16.
  // CHECK: %[[rows:.+]] = llvm.mlir.constant(64 : i64)
  // CHECK-NEXT: %[[box:.+]] = llvm.mlir.constant(512 : i64)
  // As in MLIR, both come before the tile's address.
  // CHECK: llvm.ptrtoint
  // CHECK: llvm.mlir.constant(32 : i64)
  // CHECK-NEXT: llvm.shl %[[rows]],
  // CHECK: llvm.mlir.constant(16 : i64)
  // CHECK-NEXT: llvm.shl %[[box]],
  // CHECK: llvm.shl
  // CHECK-NEXT: %[[a:.+]] = llvm.or
  %a = nvgpu.warpgroup.generate.descriptor %tile, %m : !a, !map -> <tensor = !a>
  // CHECK-NEXT: llvm.mlir.constant(0.000000e+00 : f32)
  // CHECK-NEXT: llvm.mlir.undef : !llvm.struct<(struct<(f32, f32, f32, f32)>, struct<(f32, f32, f32, f32)>)>
  // CHECK-COUNT-10: llvm.insertvalue
  %c = nvgpu.warpgroup.mma.init.accumulator -> !sums
  // CHECK-NEXT: nvvm.wgmma.fence.aligned
  // CHECK: nvvm.wgmma.mma_async %[[a]], {{.*}} <m = 64, n = 8, k = 16>, D[<f32>, <one>, <wrapped>], A[<bf16>, <one>, <row>], B[<bf16>, <one>, <row>]
  // The next 16 of K are 32 bytes on in A, and 16 rows of 128 bytes on in B.
  // CHECK-NEXT: llvm.mlir.constant(2 :
  // CHECK: llvm.mlir.constant(128 :
  // CHECK: nvvm.wgmma.mma_async
  // The next 64 rows of A.
  // CHECK: llvm.mlir.constant(512 :
  // CHECK-COUNT-2: nvvm.wgmma.mma_async
  // CHECK: nvvm.wgmma.commit.group.sync.aligned
  // CHECK-NEXT: nvvm.wgmma.wait.group.sync.aligned 1
  %d = nvgpu.warpgroup.mma %a, %b, %c {transposeB} : <tensor = !a>, <tensor = !b>, !sums -> !sums
  // CHECK-COUNT-8: memref.store
  // CHECK-NEXT: return
  nvgpu.warpgroup.mma.store %d, %out : !sums to memref<128x8xf32>
  return
}
