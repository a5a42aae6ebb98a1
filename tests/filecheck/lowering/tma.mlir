// RUN: boxlift opt %s --convert-nvgpu-to-nvvm

!b = !nvgpu.mbarrier.group<memorySpace = 3>
!tile = memref<8x64xf16, 3>
!map = !nvgpu.tensormap.descriptor<tensor = !tile, swizzle = swizzle_128b, l2promo = l2promo_128b, oob = nan, interleave = none>

// CHECK: llvm.func @mgpuTensorMapEncodeTiledMemref(i64, !llvm.ptr, i64, i64, i64, i64, i64, !llvm.ptr) -> !llvm.ptr
// CHECK-LABEL: func.func @create
func.func @create(%x: memref<*xf16>, %rows: index, %columns: index) {
  // CHECK-DAG: %[[rows:.+]] = builtin.unrealized_conversion_cast %rows
  // CHECK-DAG: %[[columns:.+]] = builtin.unrealized_conversion_cast %columns
  // CHECK-DAG: %[[x:.+]] = builtin.unrealized_conversion_cast %x : memref<*xf16> to !llvm.struct<(i64, ptr)>
  // CHECK: %[[rank:.+]] = llvm.extractvalue %[[x]][0]
  // CHECK: %[[layout:.+]] = llvm.extractvalue %[[x]][1]
  // CHECK: %[[five:.+]] = llvm.mlir.constant(5{{.*}}) : i64
  // CHECK: %[[box:.+]] = llvm.alloca %[[five]] x i64
  // CHECK: llvm.store %[[rows]],
  // CHECK: llvm.store %[[columns]],
  // CHECK-COUNT-3: llvm.store
  // CHECK-NEXT: %[[f16:.+]] = llvm.mlir.constant(6
  // CHECK-NEXT: %[[interleave:.+]] = llvm.mlir.constant(0
  // CHECK-NEXT: %[[swizzle:.+]] = llvm.mlir.constant(3
  // CHECK-NEXT: %[[l2:.+]] = llvm.mlir.constant(2
  // CHECK-NEXT: %[[oob:.+]] = llvm.mlir.constant(1
  // CHECK-NEXT: llvm.call @mgpuTensorMapEncodeTiledMemref(%[[rank]], %[[layout]], %[[f16]], %[[interleave]], %[[swizzle]], %[[l2]], %[[oob]], %[[box]])
  %m = nvgpu.tma.create.descriptor %x box[%rows, %columns] : memref<*xf16> -> !map
  return
}

// i8 and fp8 travel as u8, which is code 0, and i16 as u16, which is code 1.
// CHECK-LABEL: func.func @narrow_types
func.func @narrow_types(%a: memref<*xi8>, %b: memref<*xf8E4M3FN>, %c: memref<*xi16>, %n: index) {
  // CHECK-COUNT-5: llvm.store
  // CHECK-NEXT: llvm.mlir.constant(0
  %0 = nvgpu.tma.create.descriptor %a box[%n] : memref<*xi8> -> <tensor = memref<16xi8, 3>, swizzle = none, l2promo = none, oob = zero, interleave = none>
  // CHECK-COUNT-5: llvm.store
  // CHECK-NEXT: llvm.mlir.constant(0
  %1 = nvgpu.tma.create.descriptor %b box[%n] : memref<*xf8E4M3FN> -> <tensor = memref<16xf8E4M3FN, 3>, swizzle = none, l2promo = none, oob = zero, interleave = none>
  // CHECK-COUNT-5: llvm.store
  // CHECK-NEXT: llvm.mlir.constant(1
  %2 = nvgpu.tma.create.descriptor %c box[%n] : memref<*xi16> -> <tensor = memref<16xi16, 3>, swizzle = none, l2promo = none, oob = zero, interleave = none>
  return
}

// CHECK-LABEL: func.func @copies
func.func @copies(%m: !map, %b: !b, %tile: !tile, %view: memref<8x64xf16, strided<[64, 1], offset: ?>, 3>,
                  %column: index, %row: index, %mask: i16, %p: i1) {
  // CHECK-DAG: %[[m:.+]] = builtin.unrealized_conversion_cast %m : {{.*}} to !llvm.ptr
  // CHECK-DAG: %[[column:.+]] = builtin.unrealized_conversion_cast %column
  // CHECK-DAG: %[[row:.+]] = builtin.unrealized_conversion_cast %row
  // CHECK-DAG: %[[view:.+]] = builtin.unrealized_conversion_cast %view
  %c0 = arith.constant 0 : index
  // CHECK: nvvm.prefetch.tensormap %[[m]], predicate = %p
  nvgpu.tma.prefetch.descriptor %m, predicate = %p : !map
  // CHECK: %[[x:.+]] = llvm.trunc %[[column]]
  // CHECK: %[[y:.+]] = llvm.trunc %[[row]]
  // CHECK: nvvm.cp.async.bulk.tensor.shared.cluster.global %{{.+}}, %[[m]], %{{.+}}, box[%[[x]], %[[y]]] multicast_mask = %mask predicate = %p
  nvgpu.tma.async.load %m[%column, %row], %b[%c0] to %tile multicast_mask = %mask, predicate = %p : !map, !b -> !tile
  // CHECK: %[[offset:.+]] = llvm.extractvalue %[[view]][2]
  // CHECK: %[[start:.+]] = llvm.getelementptr %{{.+}}[%[[offset]]] : (!llvm.ptr<3>, i64) -> !llvm.ptr<3>, f16
  // CHECK: nvvm.cp.async.bulk.tensor.global.shared.cta %[[m]], %[[start]], box[
  nvgpu.tma.async.store %view to %m[%column, %row] : memref<8x64xf16, strided<[64, 1], offset: ?>, 3> -> !map
  return
}
