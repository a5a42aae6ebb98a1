// Valid IR that the chip would refuse: opt converts it and warns, and compile and run refuse it.
// RUN: boxlift opt %s --convert-nvgpu-to-nvvm --verify-diagnostics | LOWERED
// RUN: not boxlift compile %s
// RUN: not boxlift run %s

!b = !nvgpu.mbarrier.group<memorySpace = 3, num_barriers = 2>

func.func @barriers(%b: !b) {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %most = arith.constant 1048575 : index
  %too_many = arith.constant 1048576 : index
  nvgpu.mbarrier.init %b[%c0], %most : !b
  nvgpu.mbarrier.arrive.expect_tx %b[%c0], %c0 : !b
  // CHECK: illegal.mlir:17:3: error: 'nvgpu.mbarrier.init' op breaks MBAR-COUNT
  // expected-warning @+1 {{MBAR-COUNT: an arrival count must be 1 to 1048575 (2**20 - 1), but is 0}}
  nvgpu.mbarrier.init %b[%c0], %c0 : !b
  // CHECK-NEXT: MBAR-COUNT
  // expected-warning @+1 {{but is 1048576}}
  %t = nvgpu.mbarrier.arrive.nocomplete %b[%c0], %too_many : !b -> !nvgpu.mbarrier.token
  // CHECK-NEXT: MBAR-COUNT
  // expected-warning @+1 {{a byte count must be 0 to 1048575}}
  nvgpu.mbarrier.arrive.expect_tx %b[%c0], %too_many : !b
  // CHECK-NEXT: MBAR-INDEX
  // expected-warning @+1 {{MBAR-INDEX: the group has barriers 0 to 1, but the index is 2}}
  nvgpu.mbarrier.init %b[%c2], %c2 : !b
  // CHECK-NEXT: MBAR-SPACE
  // expected-warning @+1 {{MBAR-SPACE}}
  %global = nvgpu.mbarrier.create -> <memorySpace = #gpu.address_space<global>>
  // LOWERED: nvvm.mbarrier.init %{{.+}} : !llvm.ptr, i32
  nvgpu.mbarrier.init %global[%c0], %c2 : <memorySpace = #gpu.address_space<global>>
  return
}

!rows = !nvgpu.tensormap.descriptor<tensor = memref<2x4xf32, 3>, swizzle = none, l2promo = none, oob = zero, interleave = none>
!woven = !nvgpu.tensormap.descriptor<tensor = memref<2x2x8xf16, 3>, swizzle = none, l2promo = none, oob = zero, interleave = interleave_16b>

func.func @maps(%x: memref<*xf32>, %y: memref<*xi32>, %odd: memref<2x3xf32>, %turned: memref<4x4xf32, strided<[1, 4]>>,
                %woven: !woven, %tile: memref<2x2x8xf16, 3>, %b: !b, %n: index) {
  %c3 = arith.constant 3 : index
  // CHECK-NEXT: SWZ-SPAN
  // expected-warning @+1 {{SWZ-SPAN: a box row must fit its 32-byte swizzle, but is 128 bytes}}
  %0 = nvgpu.tma.create.descriptor %x box[%n, %n] : memref<*xf32> -> <tensor = memref<8x32xf32, 3>, swizzle = swizzle_32b, l2promo = none, oob = zero, interleave = none>
  %1 = nvgpu.tma.create.descriptor %x box[%n, %n] : memref<*xf32> -> <tensor = memref<8x8xf32, 3>, swizzle = swizzle_32b, l2promo = none, oob = zero, interleave = none>
  // CHECK-NEXT: BOX:
  // expected-warning @+1 {{the tensor map descriptor must have dimensions between 1 and 256 but it is 512}}
  %2 = nvgpu.tma.create.descriptor %x box[%n] : memref<*xf32> -> <tensor = memref<512xf32, 3>, swizzle = none, l2promo = none, oob = zero, interleave = none>
  // CHECK-NEXT: FILL-FLOAT
  // expected-warning @+1 {{FILL-FLOAT}}
  %3 = nvgpu.tma.create.descriptor %y box[%n] : memref<*xi32> -> <tensor = memref<4xi32, 3>, swizzle = none, l2promo = none, oob = nan, interleave = none>
  // CHECK-NEXT: BOX-TYPE
  // expected-warning @+1 {{BOX-TYPE: the box must match its type memref<2x4xf32, 3>, but axis 1 has 3}}
  %4 = nvgpu.tma.create.descriptor %x box[%n, %c3] : memref<*xf32> -> !rows
  // CHECK-NEXT: BOX-TYPE
  // expected-warning @+1 {{must have one element type}}
  %5 = nvgpu.tma.create.descriptor %y box[%n, %n] : memref<*xi32> -> !rows
  %any_odd = memref.cast %odd : memref<2x3xf32> to memref<*xf32>
  // CHECK-NEXT: STRIDE-16
  // expected-warning @+1 {{STRIDE-16}}
  %6 = nvgpu.tma.create.descriptor %any_odd box[%n, %n] : memref<*xf32> -> !rows
  %any_turned = memref.cast %turned : memref<4x4xf32, strided<[1, 4]>> to memref<*xf32>
  // CHECK: INNER-STRIDE
  // expected-warning @+2 {{STRIDE-16}}
  // expected-warning @+1 {{INNER-STRIDE}}
  %7 = nvgpu.tma.create.descriptor %any_turned box[%n, %n] : memref<*xf32> -> !rows
  // CHECK-NEXT: INTERLEAVE
  // LOWERED: nvvm.cp.async.bulk.tensor.shared.cluster.global
  // expected-warning @+1 {{INTERLEAVE: Interleave options are not supported yet.}}
  nvgpu.tma.async.load %woven[%n, %n, %n], %b[%n] to %tile : !woven, !b -> memref<2x2x8xf16, 3>
  return
}
