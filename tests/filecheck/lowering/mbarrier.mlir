// RUN: boxlift opt %s --convert-nvgpu-to-nvvm

!one = !nvgpu.mbarrier.group<memorySpace = #gpu.address_space<workgroup>>
!ring = !nvgpu.mbarrier.group<memorySpace = 3, num_barriers = 4>
!token = !nvgpu.mbarrier.token

// Later barriers get names of their own, which avoid the program's.
// CHECK-DAG: memref.global "private" @__mbarrier : memref<1xi64, 3> {alignment = 8 : i64}
// CHECK-DAG: memref.global "private" @__mbarrier_1 : memref<4xi64, 3> {alignment = 8 : i64}
// CHECK: func.func private @__mbarrier_0
func.func private @__mbarrier_0()

// CHECK-LABEL: func.func @single
func.func @single(%n: index, %phase: i1) -> i1 {
  // CHECK: %[[n:.+]] = builtin.unrealized_conversion_cast %n : index to i64
  %c0 = arith.constant 0 : index
  // CHECK: %[[memref:.+]] = memref.get_global @__mbarrier : memref<1xi64, 3>
  // CHECK-NEXT: %[[d:.+]] = builtin.unrealized_conversion_cast %[[memref]] : memref<1xi64, 3> to !llvm.struct<(ptr<3>, ptr<3>, i64, array<1 x i64>, array<1 x i64>)>
  %b = nvgpu.mbarrier.create -> !one
  // CHECK-NEXT: %[[p1:.+]] = llvm.extractvalue %[[d]][1]
  // CHECK-NEXT: %[[count:.+]] = llvm.trunc %[[n]] : i64 to i32
  // CHECK-NEXT: nvvm.mbarrier.init.shared %[[p1]], %[[count]] : !llvm.ptr<3>, i32
  nvgpu.mbarrier.init %b[%c0], %n : !one
  // CHECK-NEXT: %[[p2:.+]] = llvm.extractvalue %[[d]][1]
  // CHECK-NEXT: %[[token:.+]] = nvvm.mbarrier.arrive.shared %[[p2]] : !llvm.ptr<3> -> i64
  %t = nvgpu.mbarrier.arrive %b[%c0] : !one -> !token
  // CHECK-NEXT: %[[p3:.+]] = llvm.extractvalue %[[d]][1]
  // CHECK: nvvm.mbarrier.arrive.nocomplete.shared %[[p3]],
  %u = nvgpu.mbarrier.arrive.nocomplete %b[%c0], %n : !one -> !token
  // CHECK-NEXT: %[[p4:.+]] = llvm.extractvalue %[[d]][1]
  // CHECK: nvvm.mbarrier.arrive.expect_tx.shared %[[p4]], %{{.+}}, predicate = %phase
  nvgpu.mbarrier.arrive.expect_tx %b[%c0], %n, predicate = %phase : !one
  // CHECK-NEXT: %[[p5:.+]] = llvm.extractvalue %[[d]][1]
  // CHECK-NEXT: %[[parity:.+]] = llvm.zext %phase : i1 to i32
  // CHECK: nvvm.mbarrier.try_wait.parity.shared %[[p5]], %[[parity]],
  nvgpu.mbarrier.try_wait.parity %b[%c0], %phase, %n : !one
  // CHECK-NEXT: %[[p6:.+]] = llvm.extractvalue %[[d]][1]
  // CHECK-NEXT: %[[done:.+]] = nvvm.mbarrier.test.wait.shared %[[p6]], %[[token]]
  %done = nvgpu.mbarrier.test.wait %b[%c0], %t : !one, !token
  // CHECK-NEXT: return %[[done]]
  return %done : i1
}

// Creation works inside a region, and a loop carries the lowered types.
// CHECK-LABEL: func.func @in_regions
func.func @in_regions(%n: index, %c: i1) {
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %n, %gy = %n, %gz = %n)
             threads(%tx, %ty, %tz) in (%sx = %n, %sy = %n, %sz = %n) {
    // CHECK: scf.if
    scf.if %c {
      // CHECK-NEXT: memref.get_global @__mbarrier_1 : memref<4xi64, 3>
      %b = nvgpu.mbarrier.create -> !ring
      // CHECK: %[[slot:.+]] = llvm.getelementptr %{{.+}}[%{{.+}}] : (!llvm.ptr<3>, i64) -> !llvm.ptr<3>, i64
      // CHECK-NEXT: %[[first:.+]] = nvvm.mbarrier.arrive.shared %[[slot]]
      %first = nvgpu.mbarrier.arrive %b[%tx] : !ring -> !token
      // CHECK-NEXT: scf.for {{.*}} iter_args(%[[old:.+]] = %[[first]]) -> (i64)
      %last = scf.for %i = %tx to %n step %n iter_args(%old = %first) -> !token {
        // CHECK: nvvm.mbarrier.test.wait.shared %{{.+}}, %[[old]]
        %done = nvgpu.mbarrier.test.wait %b[%i], %old : !ring, !token
        // CHECK: %[[new:.+]] = nvvm.mbarrier.arrive.shared
        // CHECK-NEXT: scf.yield %[[new]] : i64
        %new = nvgpu.mbarrier.arrive %b[%i] : !ring -> !token
        scf.yield %new : !token
      }
    }
    gpu.terminator
  }
  return
}

// CHECK-LABEL: gpu.module @kernels
// CHECK-NEXT: memref.global "private" @__mbarrier :
gpu.module @kernels {
  gpu.func @k() kernel {
    %b = nvgpu.mbarrier.create -> !one
    gpu.return
  }
}
