// RUN: boxlift run %s

func.func private @printMemrefI32(memref<*xi32>)
memref.global "private" constant @numbers : memref<3x4xi32> = dense<[[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]>

!any = memref<?x?xi32, strided<[?, ?], offset: ?>>

func.func @show(%x: !any) {
  %unranked = memref.cast %x : !any to memref<*xi32>
  call @printMemrefI32(%unranked) : (memref<*xi32>) -> ()
  return
}

func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %numbers = memref.get_global @numbers : memref<3x4xi32>

  // CHECK: Unranked Memref base@ = 0x{{[0-9a-f]+}} rank = 2 offset = 5 sizes = [2, 2] strides = [4, 2] data =
  // CHECK-NEXT: [5, 7],
  // CHECK-NEXT: [9, 11]]
  %corner = memref.subview %numbers[%c1, 1] [2, %c2] [1, 2] : memref<3x4xi32> to memref<2x?xi32, strided<[4, 2], offset: ?>>
  %a = memref.cast %corner : memref<2x?xi32, strided<[4, 2], offset: ?>> to !any
  call @show(%a) : (!any) -> ()

  // CHECK: sizes = [4, 3] strides = [3, 1]
  // CHECK-NEXT: [0, 4, 8],
  // CHECK-NEXT: [1, 5, 9],
  %turned = memref.transpose %numbers (i, j) -> (j, i) : memref<3x4xi32> to memref<4x3xi32, strided<[1, 4]>>
  %copy = memref.alloc() : memref<4x3xi32>
  memref.copy %turned, %copy : memref<4x3xi32, strided<[1, 4]>> to memref<4x3xi32>
  %b = memref.cast %copy : memref<4x3xi32> to !any
  call @show(%b) : (!any) -> ()

  // CHECK: ( ( 1, 5, 9 ), ( 3, 7, 11 ) )
  %flat = memref.collapse_shape %copy [[0, 1]] : memref<4x3xi32> into memref<12xi32>
  %cube = memref.expand_shape %flat [[0, 1, 2]] output_shape [2, 2, 3] : memref<12xi32> into memref<2x2x3xi32>
  %odd = memref.subview %cube[0, 1, 0] [2, 1, 3] [1, 1, 1] : memref<2x2x3xi32> to memref<2x3xi32, strided<[6, 1], offset: 3>>
  %rows = vector.load %odd[%c0, %c0] : memref<2x3xi32, strided<[6, 1], offset: 3>>, vector<2x3xi32>
  vector.print %rows : vector<2x3xi32>

  // CHECK-NEXT: ( 10, 11, -1, -1 )
  %pad = arith.constant -1 : i32
  %edge = vector.transfer_read %numbers[%c2, %c2], %pad : memref<3x4xi32>, vector<4xi32>
  vector.print %edge : vector<4xi32>

  // CHECK-NEXT: ( 0, 11, 11, -1 )
  %mask = vector.create_mask %c2 : vector<4xi1>
  %mixed = vector.shuffle %edge, %edge [1, 5, 0, 0] : vector<4xi32>, vector<4xi32>
  %three = memref.alloca() : memref<4xi32>
  %zero = arith.constant 0 : i32
  linalg.fill ins(%zero : i32) outs(%three : memref<4xi32>)
  vector.maskedstore %three[%c1], %mask, %mixed : memref<4xi32>, vector<4xi1>, vector<4xi32>
  %c3 = arith.constant 3 : index
  %old = memref.atomic_rmw mins %pad, %three[%c3] : (i32, memref<4xi32>) -> i32
  %all = vector.load %three[%c0] : memref<4xi32>, vector<4xi32>
  vector.print %all : vector<4xi32>

  // CHECK-NEXT: ( ( 1.5, 2 ), ( 1.5, 7 ) )
  %row = arith.constant dense<[1.5, 2.0]> : vector<2xf16>
  %seven = arith.constant 7.0 : f16
  %both = vector.broadcast %row : vector<2xf16> to vector<2x2xf16>
  %changed = vector.insert %seven, %both[%c1, 1] : f16 into vector<2x2xf16>
  vector.print %changed : vector<2x2xf16>

  // CHECK-NEXT: ( ( 1, 3 ), ( 5, 7 ), ( 5, 9 ) )
  %columns = vector.transpose %rows, [1, 0] : vector<2x3xi32> to vector<3x2xi32>
  %top = vector.extract %rows[0] : vector<3xi32> from vector<2x3xi32>
  %pair = vector.extract_strided_slice %top {offsets = [1], sizes = [2], strides = [1]} : vector<3xi32> to vector<2xi32>
  %patched = vector.insert_strided_slice %pair, %columns {offsets = [2, 0], strides = [1]} : vector<2xi32> into vector<3x2xi32>
  vector.print %patched : vector<3x2xi32>

  // CHECK-NEXT: ( ( 1, 1, 0 ), ( 0, 0, 0 ) )
  %fixed = vector.constant_mask [1, 2] : vector<2x3xi1>
  vector.print %fixed : vector<2x3xi1>

  // CHECK-NEXT: ( 0, 1, 2, 3 )
  %iota = vector.step : vector<4xindex>
  vector.print %iota : vector<4xindex>

  // CHECK-NEXT: ( -1, 0 )
  %built = vector.from_elements %pad, %zero : vector<2xi32>
  vector.print %built : vector<2xi32>

  // The first row of numbers @ numbers.T, converted to f32 on the way.
  // CHECK-NEXT: ( 14, 38, 62 )
  %floats = memref.alloc() : memref<3x4xf32>
  %product = memref.alloc() : memref<3x3xf32>
  linalg.copy ins(%numbers : memref<3x4xi32>) outs(%floats : memref<3x4xf32>)
  linalg.fill ins(%zero : i32) outs(%product : memref<3x3xf32>)
  linalg.matmul ins(%floats, %copy : memref<3x4xf32>, memref<4x3xi32>) outs(%product : memref<3x3xf32>)
  %first = vector.load %product[%c0, %c0] : memref<3x3xf32>, vector<3xf32>
  vector.print %first : vector<3xf32>
  memref.dealloc %copy : memref<4x3xi32>
  return
}
