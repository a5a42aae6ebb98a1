// 35 threads: a whole warp and a part of one.
// RUN: boxlift run %s

func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c30 = arith.constant 30 : index
  %c35 = arith.constant 35 : index
  %out = memref.alloc() : memref<4x35xi64>
  %unranked = memref.cast %out : memref<4x35xi64> to memref<*xi64>
  gpu.host_register %unranked : memref<*xi64>
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %c35, %sy = %c1, %sz = %c1)
             workgroup(%board: memref<35xi64, 3>) {
    %c2 = arith.constant 2 : index
    %c3 = arith.constant 3 : index
    %c34 = arith.constant 34 : index
    %id = arith.index_cast %tx : index to i64
    %total = gpu.all_reduce add %id uniform {} : (i64) -> i64
    memref.store %total, %out[%c0, %tx] : memref<4x35xi64>
    %most = gpu.subgroup_reduce maxsi %id : (i64) -> i64
    memref.store %most, %out[%c1, %tx] : memref<4x35xi64>
    memref.store %id, %board[%tx] : memref<35xi64, 3>
    gpu.barrier
    %opposite = arith.subi %c34, %tx : index
    %theirs = memref.load %board[%opposite] : memref<35xi64, 3>
    memref.store %theirs, %out[%c2, %tx] : memref<4x35xi64>
    %warp = gpu.subgroup_id : index
    %number = arith.index_cast %warp : index to i64
    memref.store %number, %out[%c3, %tx] : memref<4x35xi64>
    %last = arith.cmpi eq, %tx, %c34 : index
    scf.if %last {
      %half = arith.constant 0.5 : f16
      %byte = arith.constant -3 : i8
      // CHECK: 100% "$0" \ 34 0.50 -3
      gpu.printf "100%% \"$0\" \\ %lld %.2f %d\n" %id, %half, %byte : i64, f16, i8
    }
    gpu.terminator
  }
  // CHECK-NEXT: ( ( 595, 595, 595, 595 ), ( 31, 31, 34, 34 ), ( 4, 3, 2, 1 ), ( 0, 0, 1, 1 ) )
  %around_the_edge = vector.load %out[%c0, %c30] : memref<4x35xi64>, vector<4x4xi64>
  vector.print %around_the_edge : vector<4x4xi64>
  return
}
