// RUN: boxlift opt %s -canonicalize -cse

// CHECK-LABEL: func.func @folds
func.func @folds(%x: i8) -> (i8, i8, i8, i1, i8) {
  %zero = arith.constant 0 : i8
  %two = arith.constant 2 : i8
  %minus = arith.constant -7 : i8
  // CHECK-DAG: %[[signed:.+]] = arith.constant -3 : i8
  %signed = arith.divsi %minus, %two : i8
  // CHECK-DAG: %[[unsigned:.+]] = arith.constant 124 : i8
  %unsigned = arith.divui %minus, %two : i8
  // CHECK-DAG: %[[false:.+]] = arith.constant false
  %less = arith.cmpi ult, %minus, %two : i8
  %same = scf.if %less -> i8 {
    scf.yield %two : i8
  } else {
    %sum = arith.addi %x, %zero : i8
    scf.yield %sum : i8
  }
  // CHECK-NOT: scf.if
  // CHECK: %[[undefined:.+]] = arith.divsi
  %undefined = arith.divsi %two, %zero : i8
  %unused = arith.muli %x, %x : i8
  // CHECK-NEXT: return %[[signed]], %[[unsigned]], %x, %[[false]], %[[undefined]]
  return %signed, %unsigned, %same, %less, %undefined : i8, i8, i8, i1, i8
}

// No barrier op or copy is dropped, merged or moved, though no result is used; nor is a load merged across one.
!b = !nvgpu.mbarrier.group<memorySpace = 3>
!tile = memref<4xf32, 3>
!map = !nvgpu.tensormap.descriptor<tensor = !tile, swizzle = none, l2promo = none, oob = zero, interleave = none>

// CHECK-LABEL: func.func @keeps
func.func @keeps(%i: index, %m: !map, %tile: !tile) -> (f32, f32, f32) {
  // CHECK-COUNT-2: nvgpu.mbarrier.create
  %a = nvgpu.mbarrier.create -> !b
  %b = nvgpu.mbarrier.create -> !b
  // CHECK-NEXT: nvgpu.mbarrier.init
  nvgpu.mbarrier.init %a[%i], %i : !b
  // CHECK-NEXT: nvgpu.mbarrier.arrive
  // CHECK-NEXT: nvgpu.mbarrier.arrive
  %t = nvgpu.mbarrier.arrive %a[%i] : !b -> !nvgpu.mbarrier.token
  %u = nvgpu.mbarrier.arrive %a[%i] : !b -> !nvgpu.mbarrier.token
  // CHECK-NEXT: nvgpu.mbarrier.test.wait
  // CHECK-NEXT: nvgpu.mbarrier.test.wait
  %p = nvgpu.mbarrier.test.wait %a[%i], %t : !b, !nvgpu.mbarrier.token
  %q = nvgpu.mbarrier.test.wait %a[%i], %t : !b, !nvgpu.mbarrier.token
  // CHECK-NEXT: %[[before:.+]] = memref.load
  %before = memref.load %tile[%i] : !tile
  %again = memref.load %tile[%i] : !tile
  // CHECK-NEXT: nvgpu.tma.async.load
  nvgpu.tma.async.load %m[%i], %a[%i] to %tile : !map, !b -> !tile
  // CHECK-NEXT: %[[after:.+]] = memref.load
  %after = memref.load %tile[%i] : !tile
  // CHECK-NEXT: return %[[before]], %[[before]], %[[after]]
  return %before, %again, %after : f32, f32, f32
}
