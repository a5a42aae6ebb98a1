// CTA 0 fetches four numbers with cp.async and hands them to CTA 1. Both add theirs to the tensor that they came from.
// LLVM 19 lacks these ops: mbarrier.get.
// RUN: boxlift run %s
// RUN: boxlift compile %s --emit ptx | PTX

!b = !nvgpu.mbarrier.group<memorySpace = 3, num_barriers = 2>
!tile = memref<4xi32, 3>
!map = !nvgpu.tensormap.descriptor<tensor = !tile, swizzle = none, l2promo = none, oob = zero, interleave = none>

// PTX: .shared .align 1024 .b8 tile
memref.global "private" @tile : !tile

func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c4 = arith.constant 4 : index
  %data = gpu.alloc host_shared () : memref<4xi32>
  %values = arith.constant dense<[2, 3, 5, 7]> : vector<4xi32>
  vector.store %values, %data[%c0] : memref<4xi32>, vector<4xi32>
  %source = gpu.alloc () : memref<4xi32>
  gpu.memcpy %source, %data : memref<4xi32>, memref<4xi32>
  %unranked = memref.cast %data : memref<4xi32> to memref<*xi32>
  %map = nvgpu.tma.create.descriptor %unranked box[%c4] : memref<*xi32> -> !map
  gpu.launch clusters(%cx, %cy, %cz) in (%kx = %c2, %ky = %c1, %kz = %c1)
             blocks(%bx, %by, %bz) in (%gx = %c2, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1) {
    %zero = arith.constant 0 : i32
    %one = arith.constant 1 : i32
    %bytes = arith.constant 16 : i32
    %tile = memref.get_global @tile : !tile
    %tile_index = memref.extract_aligned_pointer_as_index %tile : !tile -> index
    %tile_address = arith.index_cast %tile_index : index to i32
    %shared = llvm.inttoptr %tile_address : i32 to !llvm.ptr<3>
    %source_index = memref.extract_aligned_pointer_as_index %source : memref<4xi32> -> index
    %source_address = arith.index_cast %source_index : index to i64
    %global = llvm.inttoptr %source_address : i64 to !llvm.ptr<1>
    %descriptor = builtin.unrealized_conversion_cast %map : !map to !llvm.ptr
    %b = nvgpu.mbarrier.create -> !b
    %b_address = nvgpu.mbarrier.get %b[%c0] : !b -> i32
    %barrier = llvm.inttoptr %b_address : i32 to !llvm.ptr<3>

    nvvm.griddepcontrol wait
    nvvm.cp.async.bulk.tensor.prefetch %descriptor, box[%zero] : !llvm.ptr
    nvvm.mbarrier.init %barrier, %one : !llvm.ptr<3>, i32
    nvvm.fence.mbarrier.init
    nvvm.cluster.arrive
    nvvm.cluster.wait
    %first = arith.cmpi eq, %bx, %c0 : index
    scf.if %first {
      nvvm.cp.async.shared.global %shared, %global, 16, cache = cg : !llvm.ptr<3>, !llvm.ptr<1>
      nvvm.cp.async.mbarrier.arrive %barrier {noinc = true} : !llvm.ptr<3>
      nvvm.cp.async.commit.group
      nvvm.cp.async.wait.group 0
      nvvm.fence.proxy {kind = #nvvm.proxy_kind<async>}
      %far_tile = nvvm.mapa %shared, %one : !llvm.ptr<3> -> !llvm.ptr<7>
      %far_barrier = nvvm.mapa %barrier, %one : !llvm.ptr<3> -> !llvm.ptr<3>
      nvvm.cp.async.bulk.shared.cluster.shared.cta %far_tile, %shared, %far_barrier, %bytes : !llvm.ptr<7>, !llvm.ptr<3>
    } else {
      nvvm.mbarrier.arrive.expect_tx %barrier, %bytes : !llvm.ptr<3>, i32
    }
    nvvm.mbarrier.try_wait.parity %barrier, %zero, %bytes : !llvm.ptr<3>, i32, i32
    %lane = nvvm.read.ptx.sreg.lanemask.eq : i32
    %elected = nvvm.elect.sync %lane -> i1
    scf.if %elected {
      nvvm.cp.async.bulk.tensor.reduce %descriptor, %shared, box[%zero] {redKind = #nvvm.tma_redux_kind<add>} : !llvm.ptr, !llvm.ptr<3>
      nvvm.cp.async.bulk.commit.group
      nvvm.cp.async.bulk.wait_group 0
    }
    nvvm.memory.barrier #nvvm.mem_scope<gpu>
    nvvm.nanosleep %one
    nvvm.cluster.arrive
    nvvm.cluster.wait
    nvvm.exit
    gpu.printf "unreachable %d\n", %one : i32
    gpu.terminator
  }
  // CHECK-NOT: unreachable
  // CHECK: ( 6, 9, 15, 21 )
  %result = vector.load %data[%c0] : memref<4xi32>, vector<4xi32>
  vector.print %result : vector<4xi32>
  return
}
