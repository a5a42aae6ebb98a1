// RUN: boxlift opt %s

// CHECK: module attributes {gpu.container_module} {
module attributes {gpu.container_module} {
  // CHECK-NEXT: gpu.module @kernels {
  gpu.module @kernels {
    // CHECK-NEXT: gpu.func @k(%x: memref<?xf32>) workgroup(%s: memref<8xf32, 3>) private(%l: memref<1xf32, 5>) kernel attributes {known_block_size = array<i32: 32, 1, 1>} {
    gpu.func @k(%x: memref<?xf32>) workgroup(%s: memref<8xf32, 3>) private(%l: memref<1xf32, 5>) kernel
        attributes {gpu.known_block_size = array<i32: 32, 1, 1>} {
      // CHECK-NEXT: %t = gpu.thread_id y
      %t = gpu.thread_id y
      // CHECK-NEXT: %c = gpu.cluster_block_id z upper_bound 4
      %c = gpu.cluster_block_id z upper_bound 4
      // CHECK-NEXT: gpu.lane_id
      %lane = gpu.lane_id
      // CHECK-NEXT: gpu.dynamic_shared_memory : memref<?xi8, #gpu.address_space<workgroup>>
      %d = gpu.dynamic_shared_memory : memref<?xi8, #gpu.address_space<workgroup>>
      // CHECK-NEXT: "gpu.printf"() <{format = "bare\0A"}>
      gpu.printf "bare\n" loc("here":1:1)
      // CHECK-NEXT: %n = arith.constant 1 : i32
      %n = arith.constant 1 : i32
      // CHECK-NEXT: %got, %ok = gpu.shuffle xor %n, %n, %n : i32
      %got, %ok = gpu.shuffle xor %n, %n, %n : i32
      // CHECK-NEXT: gpu.all_reduce add %n uniform {
      %sum = gpu.all_reduce add %n uniform {} : (i32) -> i32
      // CHECK: gpu.subgroup_reduce maxsi %n : (i32) -> i32
      %most = gpu.subgroup_reduce maxsi %n : (i32) -> i32
      // CHECK-NEXT: gpu.barrier
      gpu.barrier
      gpu.return
    }
  }

  // CHECK-LABEL: func.func @host
  func.func @host(%n: index, %bytes: i32, %f: f32, %h: memref<?xf32>) {
    // CHECK-NEXT: %t = gpu.wait async
    %t = gpu.wait async
    // CHECK-NEXT: %x, %u = gpu.alloc async [%t] (%n) : memref<?xf32>
    %x, %u = gpu.alloc async [%t] (%n) : memref<?xf32>
    // CHECK-NEXT: %y = gpu.alloc host_shared () : memref<2xf32>
    %y = gpu.alloc host_shared () : memref<2xf32>
    // CHECK-NEXT: %v = gpu.memcpy async [%t, %u] %x, %h : memref<?xf32>, memref<?xf32>
    %v = gpu.memcpy async [%t, %u] %x, %h : memref<?xf32>, memref<?xf32>
    // CHECK-NEXT: gpu.memset %x, %f : memref<?xf32>, f32
    gpu.memset %x, %f : memref<?xf32>, f32
    // CHECK-NEXT: %w = gpu.launch_func async [%v] @kernels::@k clusters in (%n, %n, %n) blocks in (%n, %n, %n) threads in (%n, %n, %n) dynamic_shared_memory_size %bytes args(%x : memref<?xf32>)
    %w = gpu.launch_func async [%v] @kernels::@k clusters in (%n, %n, %n) blocks in (%n, %n, %n)
        threads in (%n, %n, %n) dynamic_shared_memory_size %bytes args(%x : memref<?xf32>)
    // CHECK-NEXT: gpu.launch clusters(%cx, %cy, %cz) in (%kx = %n, %ky = %n, %kz = %n) blocks(%bx, %by, %bz) in (%gx = %n, %gy = %n, %gz = %n) threads(%tx, %ty, %tz) in (%sx = %n, %sy = %n, %sz = %n) {
    gpu.launch clusters(%cx, %cy, %cz) in (%kx = %n, %ky = %n, %kz = %n)
               blocks(%bx, %by, %bz) in (%gx = %n, %gy = %n, %gz = %n)
               threads(%tx, %ty, %tz) in (%sx = %n, %sy = %n, %sz = %n) {
      gpu.terminator
    }
    // CHECK: gpu.wait [%w]
    gpu.wait [%w]
    // CHECK-NEXT: gpu.dealloc %x : memref<?xf32>
    gpu.dealloc %x : memref<?xf32>
    return
  }
}
