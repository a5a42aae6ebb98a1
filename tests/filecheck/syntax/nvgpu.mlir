// RUN: boxlift opt %s

!group = !nvgpu.mbarrier.group<num_barriers = 4, memorySpace = 3>
!tile = memref<64x64xf16, 3>
!map = !nvgpu.tensormap.descriptor<swizzle = swizzle_128b, tensor = !tile, l2promo = l2promo_128b, oob = nan, interleave = none>
!matrix = !nvgpu.warpgroup.descriptor<tensor = !tile>
!sums = !nvgpu.warpgroup.accumulator<fragmented = vector<64x64xf32>>

// CHECK-LABEL: func.func @barriers
func.func @barriers(%i: index, %n: index, %p: i1) -> i1 {
  // CHECK-NEXT: %b = nvgpu.mbarrier.create -> <memorySpace = 3, num_barriers = 4>
  %b = nvgpu.mbarrier.create -> !group
  // CHECK-NEXT: nvgpu.mbarrier.init %b[%i], %n : <memorySpace = 3, num_barriers = 4>
  nvgpu.mbarrier.init %b[%i], %n : !group
  // CHECK-NEXT: nvgpu.mbarrier.init %b[%i], %n, predicate = %p : <
  nvgpu.mbarrier.init %b[%i], %n, predicate = %p : <memorySpace = 3, num_barriers = 4>
  // CHECK-NEXT: %t = nvgpu.mbarrier.arrive %b[%i] : <{{.*}}> -> !nvgpu.mbarrier.token
  %t = nvgpu.mbarrier.arrive %b[%i] : !group -> !nvgpu.mbarrier.token
  // CHECK-NEXT: %u = nvgpu.mbarrier.arrive.nocomplete %b[%i], %n : <{{.*}}> -> !nvgpu.mbarrier.token
  %u = nvgpu.mbarrier.arrive.nocomplete %b[%i], %n : !group -> !nvgpu.mbarrier.token
  // CHECK-NEXT: nvgpu.mbarrier.arrive.expect_tx %b[%i], %n, predicate = %p : <
  nvgpu.mbarrier.arrive.expect_tx %b[%i], %n, predicate = %p : !group
  // CHECK-NEXT: nvgpu.mbarrier.try_wait.parity %b[%i], %p, %n : <
  nvgpu.mbarrier.try_wait.parity %b[%i], %p, %n : !group
  // CHECK-NEXT: %done = nvgpu.mbarrier.test.wait %b[%i], %t : <{{.*}}>, !nvgpu.mbarrier.token
  %done = nvgpu.mbarrier.test.wait %b[%i], %t : !group, !nvgpu.mbarrier.token
  return %done : i1
}

// CHECK-LABEL: func.func @copies
// CHECK-SAME: %b: !nvgpu.mbarrier.group<memorySpace = 3, num_barriers = 4>
func.func @copies(%x: memref<*xf16>, %tile: !tile, %b: !group, %i: index, %j: index, %mask: i16, %p: i1) {
  // CHECK-NEXT: %m = nvgpu.tma.create.descriptor %x box[%i, %j] : memref<*xf16> -> <tensor = memref<64x64xf16, 3>, swizzle = swizzle_128b, l2promo = l2promo_128b, oob = nan, interleave = none>
  %m = nvgpu.tma.create.descriptor %x box[%i, %j] : memref<*xf16> -> !map
  // CHECK-NEXT: nvgpu.tma.prefetch.descriptor %m, predicate = %p : <tensor
  nvgpu.tma.prefetch.descriptor %m, predicate = %p : !map
  // CHECK-NEXT: nvgpu.tma.async.load %m[%i, %j], %b[%i] to %tile : <{{.*}}>, <{{.*}}> -> memref<64x64xf16, 3>
  nvgpu.tma.async.load %m[%i, %j], %b[%i] to %tile : !map, !group -> !tile
  // CHECK-NEXT: nvgpu.tma.async.load %m[%i, %j], %b[%i] to %tile multicast_mask = %mask, predicate = %p :
  nvgpu.tma.async.load %m[%i, %j], %b[%i] to %tile multicast_mask = %mask, predicate = %p : !map, !group -> !tile
  // CHECK-NEXT: nvgpu.tma.async.store %tile to %m[%i, %j], predicate = %p : memref<64x64xf16, 3> -> <tensor
  nvgpu.tma.async.store %tile to %m[%i, %j], predicate = %p : !tile -> !map
  return
}

// CHECK-LABEL: func.func @products
func.func @products(%tile: !tile, %m: !map, %out: memref<64x64xf32>) {
  // CHECK-NEXT: %a = nvgpu.warpgroup.generate.descriptor %tile, %m : {{.*}} -> <tensor = memref<64x64xf16, 3>>
  %a = nvgpu.warpgroup.generate.descriptor %tile, %m : !tile, !map -> <tensor = !tile>
  // CHECK-NEXT: %c = nvgpu.warpgroup.mma.init.accumulator -> <fragmented = vector<64x64xf32>>
  %c = nvgpu.warpgroup.mma.init.accumulator -> !sums
  // CHECK-NEXT: %d = nvgpu.warpgroup.mma %a, %a, %c {transposeB, waitGroup = 0 : i32} :
  %d = nvgpu.warpgroup.mma %a, %a, %c {transposeB, waitGroup = 0 : i32} : !matrix, !matrix, !sums -> !sums
  // CHECK-NEXT: nvgpu.warpgroup.mma.store %d, %out : <fragmented = vector<64x64xf32>> to memref<64x64xf32>
  nvgpu.warpgroup.mma.store %d, %out : !sums to memref<64x64xf32>
  return
}
