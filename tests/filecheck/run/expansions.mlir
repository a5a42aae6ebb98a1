// Ops that become others as they are read.
// RUN: boxlift run %s

func.func @main() {
  %c0 = arith.constant 0 : index
  %a = arith.constant -7 : index
  %b = arith.constant 3 : index
  // An index prints unsigned: this is -2.
  // CHECK: 18446744073709551614
  %floor = affine.apply affine_map<(i) -> (i floordiv 4)>(%a)
  vector.print %floor : index
  // CHECK-NEXT: 1
  %mod = affine.apply affine_map<()[s] -> (s mod 4)>()[%a]
  vector.print %mod : index
  // ceil(-7 / 2) - (3 * 5) mod 4 + 100
  // CHECK-NEXT: 94
  %mixed = affine.apply affine_map<(i)[s] -> (i ceildiv 2 - s * 5 mod 4 + 100)>(%a)[%b]
  vector.print %mixed : index
  // CHECK-NEXT: 3
  %same = affine.apply affine_map<(i, j) -> (j)>(%a, %b)
  vector.print %same : index
  // CHECK-NEXT: 2
  %least = affine.min affine_map<(i, j) -> (-i, 2, j)>(%a, %b)
  vector.print %least : index
  // CHECK-NEXT: 7
  %most = affine.max affine_map<(i, j) -> (-i, 2, j)>(%a, %b)
  vector.print %most : index

  %v = arith.constant dense<[[1, 2], [3, 4]]> : vector<2x2xi32>
  %e:4 = vector.to_elements %v : vector<2x2xi32>
  %any = ub.poison : vector<1xi32>
  %third = vector.insert %e#2, %any[0] : i32 into vector<1xi32>
  // CHECK-NEXT: ( 3 )
  vector.print %third : vector<1xi32>

  %x = memref.alloc() : memref<2x2xi32>
  %y = memref.alloc() : memref<2x2xi32>
  %zero = arith.constant 0 : i32
  vector.store %v, %x[%c0, %c0] : memref<2x2xi32>, vector<2x2xi32>
  // CHECK-NEXT: ( ( 5, 11 ), ( 11, 25 ) )
  linalg.fill ins(%zero : i32) outs(%y : memref<2x2xi32>)
  linalg.matmul indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
    ins(%x, %x : memref<2x2xi32>, memref<2x2xi32>) outs(%y : memref<2x2xi32>)
  %with_b = vector.load %y[%c0, %c0] : memref<2x2xi32>, vector<2x2xi32>
  vector.print %with_b : vector<2x2xi32>
  // CHECK-NEXT: ( ( 10, 14 ), ( 14, 20 ) )
  linalg.fill ins(%zero : i32) outs(%y : memref<2x2xi32>)
  linalg.matmul_transpose_a ins(%x, %x : memref<2x2xi32>, memref<2x2xi32>) outs(%y : memref<2x2xi32>)
  %with_a = vector.load %y[%c0, %c0] : memref<2x2xi32>, vector<2x2xi32>
  vector.print %with_a : vector<2x2xi32>
  return
}
