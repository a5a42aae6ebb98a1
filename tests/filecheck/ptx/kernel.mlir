// A kernel's parameters, shared memory and source lines.
// RUN: boxlift compile %s --emit ptx

!b = !nvgpu.mbarrier.group<memorySpace = #gpu.address_space<workgroup>>
!plain = !nvgpu.tensormap.descriptor<tensor = memref<32xf32, 3>, swizzle = none, l2promo = none, oob = zero, interleave = none>
!swizzled = !nvgpu.tensormap.descriptor<tensor = memref<8x32xf32, 3>, swizzle = swizzle_128b, l2promo = none, oob = zero, interleave = none>

memref.global "private" @row : memref<32xf32, 3>
memref.global "private" @tiles : memref<2x8x32xf32, 3> {alignment = 16 : i64}
memref.global "private" @legacy : memref<0xf32, 3>

// CHECK: .extern .shared .align 1024 .b8 legacy[];
// CHECK: .visible .entry host_kernel(
// CHECK-NEXT: .param .align 64 .b8 host_kernel_param_0[128],
// CHECK-NEXT: .param .align 64 .b8 host_kernel_param_1[128],
// The memref is a pointer, its dynamic size, then its dynamic stride.
// CHECK-NEXT: .param .u64 {{.*}}host_kernel_param_2,
// CHECK-NEXT: .param .u64 host_kernel_param_3,
// CHECK-NEXT: .param .u64 host_kernel_param_4
// CHECK-NEXT: )
// CHECK-NEXT: .reqntid 32, 1, 1
// CHECK-DAG: .shared .align 128 .b8 row[128];
// CHECK-DAG: .shared .align 1024 .b8 tiles[2048];
// The barrier is a global, as an alloca would end up in local memory.
// CHECK-DAG: .shared .align 8 .b8 __mbarrier[8];
// CHECK-NOT: .local
func.func @host(%first: !plain, %second: !swizzled, %out: memref<?x4xf32, strided<[?, 1]>>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c32 = arith.constant 32 : index
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %c32, %sy = %c1, %sz = %c1) {
    %b = nvgpu.mbarrier.create -> !b
    // CHECK: .loc 1 36 5
    // CHECK: mbarrier.init.shared
    nvgpu.mbarrier.init %b[%c0], %c1 : !b
    %row = memref.get_global @row : memref<32xf32, 3>
    // CHECK: .loc 2 7 3
    // CHECK: cp.async.bulk.tensor.1d
    nvgpu.tma.async.load %first[%c0], %b[%c0] to %row : !plain, !b -> memref<32xf32, 3> loc(#late)
    %tiles = memref.get_global @tiles : memref<2x8x32xf32, 3>
    %tile = memref.subview %tiles[1, 0, 0] [1, 8, 32] [1, 1, 1]
        : memref<2x8x32xf32, 3> to memref<8x32xf32, strided<[32, 1], offset: 256>, 3>
    // CHECK: add.s{{(32|64)}} {{.*}}, 1024;
    // CHECK: cp.async.bulk.tensor.2d.global
    nvgpu.tma.async.store %tile to %second[%c0, %c0] : memref<8x32xf32, strided<[32, 1], offset: 256>, 3> -> !swizzled
    %legacy = memref.get_global @legacy : memref<0xf32, 3>
    // CHECK: ld.shared.v{{(4.b32|2.b64)}}
    %v = vector.load %legacy[%tx] {alignment = 16 : i64} : memref<0xf32, 3>, vector<4xf32>
    // CHECK-NOT: fma
    // CHECK: mul.rn.f32
    // CHECK: add.rn.f32
    %squares = arith.mulf %v, %v : vector<4xf32>
    %sums = arith.addf %squares, %v : vector<4xf32>
    // CHECK: st.global.v4.b32
    vector.store %sums, %out[%tx, %c0] {alignment = 16 : i64} : memref<?x4xf32, strided<[?, 1]>>, vector<4xf32>
    gpu.terminator
  }
  return
}
// CHECK: .file 1 "{{.*}}kernel.mlir"
// CHECK: .file 2 "model.py"
#late = loc(callsite("load"("model.py":7:3) at "main.py":1:1))
