// Copies a 100 x 32 matrix through a ring of two 16-row stages: the next tile loads while this one is stored.
// The last tile hangs over the edge, where a load reads zeros and a store writes nothing.
//
// RUN: boxlift run %s
// CHECK: mismatches: 0

!barriers = !nvgpu.mbarrier.group<memorySpace = #gpu.address_space<workgroup>, num_barriers = 2>
!matrix = memref<100x32xf32>
!shared = memref<?xi8, #gpu.address_space<workgroup>>
!tile = memref<16x32xf32, #gpu.address_space<workgroup>>
!map = !nvgpu.tensormap.descriptor<tensor = !tile, swizzle = none, l2promo = none, oob = zero, interleave = none>

func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c16 = arith.constant 16 : index
  %c32 = arith.constant 32 : index
  %rows = arith.constant 100 : index
  %tiles = arith.constant 7 : index
  %ring_bytes = arith.constant 4096 : i32

  %source = gpu.alloc host_shared () : !matrix
  %target = gpu.alloc host_shared () : !matrix
  scf.parallel (%row, %column) = (%c0, %c0) to (%rows, %c32) step (%c1, %c1) {
    %start = arith.muli %row, %c32 : index
    %number = arith.addi %start, %column : index
    %integer = arith.index_cast %number : index to i32
    %value = arith.sitofp %integer : i32 to f32
    memref.store %value, %source[%row, %column] : !matrix
  }
  %any_source = memref.cast %source : !matrix to memref<*xf32>
  %any_target = memref.cast %target : !matrix to memref<*xf32>
  %from = nvgpu.tma.create.descriptor %any_source box[%c16, %c32] : memref<*xf32> -> !map
  %to = nvgpu.tma.create.descriptor %any_target box[%c16, %c32] : memref<*xf32> -> !map

  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1)
             dynamic_shared_memory_size %ring_bytes {
    %ring = gpu.dynamic_shared_memory : !shared
    %tile_bytes = arith.constant 2048 : index
    %ticks = arith.constant 1000000 : index
    %full = nvgpu.mbarrier.create -> !barriers
    nvgpu.mbarrier.init %full[%c0], %c1 : !barriers
    nvgpu.mbarrier.init %full[%c1], %c1 : !barriers

    // Step i starts the load of tile i, and stores tile i - 1.
    %steps = arith.addi %tiles, %c1 : index
    scf.for %i = %c0 to %steps step %c1 {
      %loads = arith.cmpi ult, %i, %tiles : index
      scf.if %loads {
        %stage = arith.remui %i, %c2 : index
        %offset = arith.muli %stage, %tile_bytes : index
        %tile = memref.view %ring[%offset][] : !shared to !tile
        %row = arith.muli %i, %c16 : index
        // The store that last read this stage must be done with it.
        nvvm.cp.async.bulk.wait_group 0 {read}
        nvgpu.mbarrier.arrive.expect_tx %full[%stage], %tile_bytes : !barriers
        nvgpu.tma.async.load %from[%c0, %row], %full[%stage] to %tile : !map, !barriers -> !tile
      }
      %stores = arith.cmpi ugt, %i, %c0 : index
      scf.if %stores {
        %previous = arith.subi %i, %c1 : index
        %stage = arith.remui %previous, %c2 : index
        %offset = arith.muli %stage, %tile_bytes : index
        %tile = memref.view %ring[%offset][] : !shared to !tile
        %row = arith.muli %previous, %c16 : index
        %lap = arith.divui %previous, %c2 : index
        %parity = arith.index_cast %lap : index to i1
        nvgpu.mbarrier.try_wait.parity %full[%stage], %parity, %ticks : !barriers
        nvgpu.tma.async.store %tile to %to[%c0, %row] : !tile -> !map
        nvvm.cp.async.bulk.commit.group
      }
    }
    nvvm.cp.async.bulk.wait_group 0
    gpu.terminator
  }

  %mismatches = scf.parallel (%row, %column) = (%c0, %c0) to (%rows, %c32) step (%c1, %c1) init (%c0) -> index {
    %wanted = memref.load %source[%row, %column] : !matrix
    %found = memref.load %target[%row, %column] : !matrix
    %differs = arith.cmpf une, %wanted, %found : f32
    %count = arith.index_castui %differs : i1 to index
    scf.reduce(%count : index) {
    ^bb0(%left: index, %right: index):
      %sum = arith.addi %left, %right : index
      scf.reduce.return %sum : index
    }
  }
  vector.print str "mismatches: "
  vector.print %mismatches : index
  return
}
