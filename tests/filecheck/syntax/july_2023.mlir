// The first spelling of the barrier ops is read into today's: barrier 0 of a group of one, and an i1 phase.
// RUN: boxlift opt %s

!b = !nvgpu.mbarrier.barrier<memorySpace = #gpu.address_space<workgroup>>
!tile = memref<16xf32, 3>
!map = !nvgpu.tensormap.descriptor<tensor = !tile, swizzle = none, l2promo = none, oob = zero, interleave = none>

// CHECK-LABEL: func.func @custom
// CHECK-SAME: %b: !nvgpu.mbarrier.group<memorySpace = #gpu.address_space<workgroup>>
func.func @custom(%b: !b, %n: index, %m: !map, %tile: !tile) {
  // CHECK-NEXT: %[[zero:.+]] = arith.constant 0 : index
  // CHECK-NEXT: nvgpu.mbarrier.init %b[%[[zero]]], %n
  nvgpu.mbarrier.init %b, %n : !b
  // CHECK: nvgpu.tma.async.load %m[%n], %b[%{{.+}}] to %tile
  nvgpu.tma.async.load %m[%n], %b to %tile : !map, !b -> !tile
  // CHECK: %[[phase:.+]] = arith.index_cast %n : index to i1
  // CHECK: nvgpu.mbarrier.try_wait.parity %b[%{{.+}}], %[[phase]], %n
  nvgpu.mbarrier.try_wait.parity %b, %n, %n : !b
  return
}

// CHECK-LABEL: func.func @generic
func.func @generic(%b: !b, %n: index, %m: !map, %tile: !tile) {
  // CHECK: nvgpu.mbarrier.arrive.nocomplete %b[%{{[0-9]+}}], %n
  %t = "nvgpu.mbarrier.arrive.nocomplete"(%b, %n) : (!b, index) -> !nvgpu.mbarrier.token
  // CHECK: nvgpu.tma.async.load %m[%n], %b[%{{[0-9]+}}] to %tile
  "nvgpu.tma.async.load"(%tile, %b, %m, %n) : (!tile, !b, !map, index) -> ()
  // CHECK: nvgpu.mbarrier.try_wait.parity %b[%{{[0-9]+}}], %{{[0-9]+}}, %n
  "nvgpu.mbarrier.try_wait.parity"(%b, %n, %n) : (!b, index, index) -> ()
  return
}

// CHECK-LABEL: func.func @other_dialects
func.func @other_dialects(%v: vector<2x4xf32>, %x: memref<8xf32>) {
  // CHECK-NEXT: vector.extract %v[1, 2] : f32 from vector<2x4xf32>
  %e = vector.extract %v[1, 2] : vector<2x4xf32>
  // CHECK-NEXT: arith.maximumf %e, %e : f32
  %f = arith.maxf %e, %e : f32
  // CHECK-NEXT: memref.expand_shape %x {{.*}} output_shape [2, 4]
  %y = memref.expand_shape %x [[0, 1]] : memref<8xf32> into memref<2x4xf32>
  return
}
