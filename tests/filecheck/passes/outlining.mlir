// RUN: boxlift opt %s --gpu-kernel-outlining
// RUN: boxlift opt %s --gpu-lower-to-nvvm-pipeline="cubin-chip=sm_90a cubin-features=+ptx80" | BINARY

// CHECK: module attributes {gpu.container_module}
memref.global "private" @scratch : memref<4xf32, 3>

func.func @double(%x: f32) -> f32 {
  %y = arith.addf %x, %x : f32
  return %y : f32
}

// CHECK-LABEL: func.func @main
func.func @main(%n: index, %x: f32) {
  %c1 = arith.constant 1 : index
  // CHECK: gpu.launch_func @main_kernel::@main_kernel blocks in (%n, %c1, %c1) threads in (%c1, %c1, %c1) args(%x : f32)
  // BINARY: gpu.launch_func @main_kernel::@main_kernel
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %n, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1) {
    %scratch = memref.get_global @scratch : memref<4xf32, 3>
    %y = func.call @double(%x) : (f32) -> f32
    %at = arith.addi %bx, %c1 : index
    memref.store %y, %scratch[%at] : memref<4xf32, 3>
    gpu.terminator
  }
  // CHECK: gpu.launch_func @main_kernel_0::@main_kernel
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %n, %sy = %c1, %sz = %c1) {
    gpu.terminator
  }
  return
}

// CHECK: gpu.module @main_kernel {
// CHECK-NEXT: gpu.func @main_kernel(%{{.+}}: f32) kernel attributes {known_block_size = array<i32: 1, 1, 1>}
// CHECK-NEXT: arith.constant 1 : index
// CHECK-NEXT: gpu.block_id x
// CHECK: gpu.return
// CHECK: memref.global "private" @scratch
// CHECK: func.func @double
// CHECK: gpu.module @main_kernel_0 {
// CHECK-NEXT: gpu.func @main_kernel() kernel {

// BINARY-NOT: gpu.module
// BINARY: gpu.binary @main_kernel [#gpu.object<#nvvm.target<chip = "sm_90a", features = "+ptx80">, assembly = "{{.*}}.entry main_kernel
// BINARY: gpu.binary @main_kernel_0
