// D = A @ B for 64 x 64 matrices of f16, by one warpgroup: TMA loads both operands with the 128-byte swizzle,
// wgmma multiplies them, and the host compares the result with linalg.matmul.
//
// RUN: boxlift run %s
// CHECK: D[0, 0..3] = ( 3, 2, 1, 5 )
// CHECK-NEXT: mismatches: 0

!barriers = !nvgpu.mbarrier.group<memorySpace = #gpu.address_space<workgroup>>
!input = memref<64x64xf16>
!output = memref<64x64xf32>
!tile = memref<64x64xf16, 3>
!map = !nvgpu.tensormap.descriptor<tensor = !tile, swizzle = swizzle_128b, l2promo = none, oob = zero, interleave = none>
!operand = !nvgpu.warpgroup.descriptor<tensor = !tile>
!accumulator = !nvgpu.warpgroup.accumulator<fragmented = vector<64x64xf32>>

memref.global "private" @a_tile : !tile
memref.global "private" @b_tile : !tile

// Fills a matrix with (row + 2 * column) % period - period / 2: small integers, whose sums are exact.
func.func @fill(%matrix: !input, %period: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c64 = arith.constant 64 : index
  %middle = arith.divui %period, %c2 : index
  scf.parallel (%row, %column) = (%c0, %c0) to (%c64, %c64) step (%c1, %c1) {
    %twice = arith.muli %column, %c2 : index
    %sum = arith.addi %row, %twice : index
    %wrapped = arith.remui %sum, %period : index
    %centered = arith.subi %wrapped, %middle : index
    %integer = arith.index_cast %centered : index to i32
    %value = arith.sitofp %integer : i32 to f16
    memref.store %value, %matrix[%row, %column] : !input
  }
  return
}

func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c5 = arith.constant 5 : index
  %c7 = arith.constant 7 : index
  %c64 = arith.constant 64 : index
  %c128 = arith.constant 128 : index
  %a = gpu.alloc host_shared () : !input
  %b = gpu.alloc host_shared () : !input
  %d = gpu.alloc host_shared () : !output
  call @fill(%a, %c7) : (!input, index) -> ()
  call @fill(%b, %c5) : (!input, index) -> ()
  %any_a = memref.cast %a : !input to memref<*xf16>
  %any_b = memref.cast %b : !input to memref<*xf16>
  %a_map = nvgpu.tma.create.descriptor %any_a box[%c64, %c64] : memref<*xf16> -> !map
  %b_map = nvgpu.tma.create.descriptor %any_b box[%c64, %c64] : memref<*xf16> -> !map

  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
             threads(%thread, %ty, %tz) in (%sx = %c128, %sy = %c1, %sz = %c1) {
    %a_tile = memref.get_global @a_tile : !tile
    %b_tile = memref.get_global @b_tile : !tile
    %bytes = arith.constant 16384 : index
    %first_phase = arith.constant false
    %ticks = arith.constant 1000000 : index
    %loaded = nvgpu.mbarrier.create -> !barriers
    %leader = arith.cmpi eq, %thread, %c0 : index
    scf.if %leader {
      nvgpu.mbarrier.init %loaded[%c0], %c1 : !barriers
      nvgpu.mbarrier.arrive.expect_tx %loaded[%c0], %bytes : !barriers
      nvgpu.tma.async.load %a_map[%c0, %c0], %loaded[%c0] to %a_tile : !map, !barriers -> !tile
      nvgpu.tma.async.load %b_map[%c0, %c0], %loaded[%c0] to %b_tile : !map, !barriers -> !tile
    }
    gpu.barrier
    nvgpu.mbarrier.try_wait.parity %loaded[%c0], %first_phase, %ticks : !barriers

    %left = nvgpu.warpgroup.generate.descriptor %a_tile, %a_map : !tile, !map -> !operand
    %right = nvgpu.warpgroup.generate.descriptor %b_tile, %b_map : !tile, !map -> !operand
    %zero = nvgpu.warpgroup.mma.init.accumulator -> !accumulator
    // B is row-major, so its K is not contiguous: wgmma calls that transposed.
    %product = nvgpu.warpgroup.mma %left, %right, %zero {transposeB, waitGroup = 0 : i32}
        : !operand, !operand, !accumulator -> !accumulator
    nvgpu.warpgroup.mma.store %product, %d : !accumulator to !output
    gpu.terminator
  }

  %reference = memref.alloc() : !output
  %nothing = arith.constant 0.0 : f32
  linalg.fill ins(%nothing : f32) outs(%reference : !output)
  linalg.matmul ins(%a, %b : !input, !input) outs(%reference : !output)
  %mismatches = scf.for %row = %c0 to %c64 step %c1 iter_args(%so_far = %c0) -> index {
    %wanted = vector.load %reference[%row, %c0] : !output, vector<64xf32>
    %found = vector.load %d[%row, %c0] : !output, vector<64xf32>
    %differs = arith.cmpf une, %wanted, %found : vector<64xf32>
    %counts = arith.index_castui %differs : vector<64xi1> to vector<64xindex>
    %total = vector.reduction <add>, %counts, %so_far : vector<64xindex> into index
    scf.yield %total : index
  }
  %corner = vector.load %d[%c0, %c0] : !output, vector<4xf32>
  vector.print str "D[0, 0..3] = "
  vector.print %corner : vector<4xf32>
  vector.print str "mismatches: "
  vector.print %mismatches : index
  return
}
