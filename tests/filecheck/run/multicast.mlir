// One CTA of a cluster loads a tile for both. The map lies in global memory, since the kernel fences it.
// LLVM 19 lacks these ops: tma.fence.descriptor, tma.destroy.descriptor, mbarrier.inval.
// RUN: boxlift run %s

!b = !nvgpu.mbarrier.group<memorySpace = 3>
!tile = memref<4xi32, 3>
!map = !nvgpu.tensormap.descriptor<tensor = !tile, swizzle = none, l2promo = none, oob = zero, interleave = none>

memref.global "private" @tile : !tile

func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c4 = arith.constant 4 : index
  %data = gpu.alloc host_shared () : memref<4xi32>
  %out = gpu.alloc host_shared () : memref<2x4xi32>
  %values = arith.constant dense<[2, 3, 5, 7]> : vector<4xi32>
  vector.store %values, %data[%c0] : memref<4xi32>, vector<4xi32>
  %unranked = memref.cast %data : memref<4xi32> to memref<*xi32>
  %map = nvgpu.tma.create.descriptor %unranked box[%c4] : memref<*xi32> -> !map
  gpu.launch clusters(%cx, %cy, %cz) in (%kx = %c2, %ky = %c1, %kz = %c1)
             blocks(%bx, %by, %bz) in (%gx = %c2, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1) {
    %tile = memref.get_global @tile : !tile
    %b = nvgpu.mbarrier.create -> !b
    %bytes = arith.constant 16 : index
    %both = arith.constant 3 : i16
    %even = arith.constant false
    // A barrier may be initialized again after an inval.
    nvgpu.mbarrier.init %b[%c0], %c4 : !b
    nvgpu.mbarrier.inval %b[%c0] : !b
    nvgpu.mbarrier.init %b[%c0], %c1 : !b
    nvgpu.mbarrier.arrive.expect_tx %b[%c0], %bytes : !b
    nvvm.fence.mbarrier.init
    nvvm.cluster.arrive
    nvvm.cluster.wait
    %rank = gpu.cluster_block_id x
    %first = arith.cmpi eq, %rank, %c0 : index
    nvgpu.tma.fence.descriptor %map : !map
    nvgpu.tma.async.load %map[%c0], %b[%c0] to %tile multicast_mask = %both, predicate = %first : !map, !b -> !tile
    nvgpu.mbarrier.try_wait.parity %b[%c0], %even, %bytes : !b
    %got = vector.load %tile[%c0] : !tile, vector<4xi32>
    vector.store %got, %out[%bx, %c0] : memref<2x4xi32>, vector<4xi32>
    nvvm.cluster.arrive
    nvvm.cluster.wait
    gpu.terminator
  }
  nvgpu.tma.destroy.descriptor %map : !map
  // CHECK: ( ( 2, 3, 5, 7 ), ( 2, 3, 5, 7 ) )
  %result = vector.load %out[%c0, %c0] : memref<2x4xi32>, vector<2x4xi32>
  vector.print %result : vector<2x4xi32>
  return
}
