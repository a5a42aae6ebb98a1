// 32 threads each write a square, meet at an mbarrier, and then read the square of the thread opposite.
//
// RUN: boxlift run %s
// CHECK: ( 961, 900, 841, 784 )

!barriers = !nvgpu.mbarrier.group<memorySpace = #gpu.address_space<workgroup>>

memref.global "private" @squares : memref<32xindex, 3>

func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c31 = arith.constant 31 : index
  %c32 = arith.constant 32 : index
  %result = gpu.alloc host_shared () : memref<32xindex>

  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
             threads(%thread, %ty, %tz) in (%sx = %c32, %sy = %c1, %sz = %c1) {
    %squares = memref.get_global @squares : memref<32xindex, 3>
    %barrier = nvgpu.mbarrier.create -> !barriers
    %leader = arith.cmpi eq, %thread, %c0 : index
    nvgpu.mbarrier.init %barrier[%c0], %c32, predicate = %leader : !barriers
    gpu.barrier

    %square = arith.muli %thread, %thread : index
    memref.store %square, %squares[%thread] : memref<32xindex, 3>
    %token = nvgpu.mbarrier.arrive %barrier[%c0] : !barriers -> !nvgpu.mbarrier.token

    %first_phase = arith.constant false
    %ticks = arith.constant 1000000 : index
    nvgpu.mbarrier.try_wait.parity %barrier[%c0], %first_phase, %ticks : !barriers
    %opposite = arith.subi %c31, %thread : index
    %theirs = memref.load %squares[%opposite] : memref<32xindex, 3>
    memref.store %theirs, %result[%thread] : memref<32xindex>
    gpu.terminator
  }

  %head = vector.load %result[%c0] : memref<32xindex>, vector<4xindex>
  vector.print %head : vector<4xindex>
  return
}
