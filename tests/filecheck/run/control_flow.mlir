// RUN: boxlift run %s

func.func @fibonacci(%n: i32) -> i32 {
  %one = arith.constant 1 : i32
  %small = arith.cmpi sle, %n, %one : i32
  cf.cond_br %small, ^done(%n : i32), ^recurse
^done(%result: i32):
  return %result : i32
^recurse:
  %a = arith.subi %n, %one : i32
  %b = arith.subi %a, %one : i32
  %x = call @fibonacci(%a) : (i32) -> i32
  %y = call @fibonacci(%b) : (i32) -> i32
  %sum = arith.addi %x, %y : i32
  cf.br ^done(%sum : i32)
}

func.func @divide(%a: index, %b: index) -> (index, index) {
  %quotient = index.floordivs %a, %b
  %remainder = index.rems %a, %b
  return %quotient, %remainder : index, index
}

func.func @main() -> i32 {
  %c0 = index.constant 0
  %c1 = index.constant 1
  %c2 = index.constant 2
  %c3 = index.constant 3
  %ten = arith.constant 10 : i32
  // CHECK: 55
  %f = call @fibonacci(%ten) : (i32) -> i32
  vector.print %f : i32

  // The Collatz sequence from 27 takes 111 steps.
  // CHECK-NEXT: 111
  %start = index.constant 27
  %end:2 = scf.while (%n = %start, %steps = %c0) : (index, index) -> (index, index) {
    %more = index.cmp ne(%n, %c1)
    scf.condition(%more) %n, %steps : index, index
  } do {
  ^bb0(%n: index, %steps: index):
    %half, %odd = func.call @divide(%n, %c2) : (index, index) -> (index, index)
    %next = scf.index_switch %odd -> index
    case 0 {
      scf.yield %half : index
    }
    default {
      %triple = index.mul %n, %c3
      %up = index.add %triple, %c1
      scf.yield %up : index
    }
    %count = index.add %steps, %c1
    scf.yield %next, %count : index, index
  }
  vector.print %end#1 : index

  // The entry's result is printed.
  // CHECK-NEXT: 65
  %picked = scf.execute_region -> i32 {
    cf.switch %ten : i32, [default: ^other, 10: ^ten(%f : i32)]
  ^other:
    scf.yield %ten : i32
  ^ten(%given: i32):
    %total = arith.addi %given, %ten : i32
    scf.yield %total : i32
  }
  return %picked : i32
}
