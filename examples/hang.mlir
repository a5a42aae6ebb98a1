// A deliberate bug: the barrier is told to expect 1024 bytes, but the load brings 512. A GPU would spin for
// ever without a word. The emulator says who waits, at which line, and for what.
//
// RUN: not boxlift run --device cpu %s
// CHECK: error: deadlock:
// CHECK: hang.mlir:33:5
// CHECK: expects 1024 bytes, 512 arrived

!barriers = !nvgpu.mbarrier.group<memorySpace = #gpu.address_space<workgroup>>
!tile = memref<128xf32, 3>
!map = !nvgpu.tensormap.descriptor<tensor = !tile, swizzle = none, l2promo = none, oob = zero, interleave = none>

memref.global "private" @tile : !tile

func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c128 = arith.constant 128 : index
  %data = gpu.alloc () : memref<256xf32>
  %unranked = memref.cast %data : memref<256xf32> to memref<*xf32>
  %map = nvgpu.tma.create.descriptor %unranked box[%c128] : memref<*xf32> -> !map

  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1) {
    %tile = memref.get_global @tile : !tile
    %barrier = nvgpu.mbarrier.create -> !barriers
    %whole_tensor = arith.constant 1024 : index
    %first_phase = arith.constant false
    %ticks = arith.constant 1000000 : index
    nvgpu.mbarrier.init %barrier[%c0], %c1 : !barriers
    nvgpu.mbarrier.arrive.expect_tx %barrier[%c0], %whole_tensor : !barriers
    nvgpu.tma.async.load %map[%c0], %barrier[%c0] to %tile : !map, !barriers -> !tile
    nvgpu.mbarrier.try_wait.parity %barrier[%c0], %first_phase, %ticks : !barriers
    gpu.terminator
  }
  return
}
