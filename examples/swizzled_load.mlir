// Loads 8 rows of 128 bytes with the 128-byte swizzle, and prints where each 16-byte unit of a row landed:
// unit u of row r lies at place u ^ r, so a column is spread over all the banks of shared memory.
//
// RUN: boxlift run %s
// CHECK:      row 0: 0 1 2 3 4 5 6 7
// CHECK-NEXT: row 1: 1 0 3 2 5 4 7 6
// CHECK-NEXT: row 2: 2 3 0 1 6 7 4 5
// CHECK:      row 7: 7 6 5 4 3 2 1 0

!barriers = !nvgpu.mbarrier.group<memorySpace = #gpu.address_space<workgroup>>
!tile = memref<8x32xi32, 3>
!map = !nvgpu.tensormap.descriptor<tensor = !tile, swizzle = swizzle_128b, l2promo = none, oob = zero, interleave = none>

memref.global "private" @tile : !tile

func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c4 = arith.constant 4 : index
  %c8 = arith.constant 8 : index
  %c32 = arith.constant 32 : index

  // Each element holds the number of its unit.
  %host = memref.alloc() : memref<8x32xi32>
  scf.for %row = %c0 to %c8 step %c1 {
    scf.for %column = %c0 to %c32 step %c1 {
      %unit = arith.divui %column, %c4 : index
      %value = arith.index_cast %unit : index to i32
      memref.store %value, %host[%row, %column] : memref<8x32xi32>
    }
  }
  %device = gpu.alloc () : memref<8x32xi32>
  gpu.memcpy %device, %host : memref<8x32xi32>, memref<8x32xi32>
  %unranked = memref.cast %device : memref<8x32xi32> to memref<*xi32>
  %map = nvgpu.tma.create.descriptor %unranked box[%c8, %c32] : memref<*xi32> -> !map

  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1) {
    %tile = memref.get_global @tile : !tile
    %barrier = nvgpu.mbarrier.create -> !barriers
    %bytes = arith.constant 1024 : index
    %first_phase = arith.constant false
    %ticks = arith.constant 1000000 : index
    nvgpu.mbarrier.init %barrier[%c0], %c1 : !barriers
    nvgpu.mbarrier.arrive.expect_tx %barrier[%c0], %bytes : !barriers
    nvgpu.tma.async.load %map[%c0, %c0], %barrier[%c0] to %tile : !map, !barriers -> !tile
    nvgpu.mbarrier.try_wait.parity %barrier[%c0], %first_phase, %ticks : !barriers

    scf.for %row = %c0 to %c8 step %c1 {
      gpu.printf "row %lld:" %row : index
      scf.for %column = %c0 to %c32 step %c4 {
        %unit = memref.load %tile[%row, %column] : !tile
        gpu.printf " %d" %unit : i32
      }
      gpu.printf "\n"
    }
    gpu.terminator
  }
  return
}
