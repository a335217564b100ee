// RUN: mixr-opt %s -p keep-reference,lower-to-loops | filecheck %s

// The reference is quoted, so that the module has nothing that upstream does not know.
func.func @negate(
    %x: !migraphx.shaped<4xf32, 1>
) -> !migraphx.shaped<4xf32, 1> {
  %y = migraphx.neg %x
      : <4xf32, 1> -> <4xf32, 1>
  return %y : !migraphx.shaped<4xf32, 1>
}

// CHECK:      func.func @negate(%x: memref<4xf32>, %output0: memref<4xf32>) attributes {original_func = @negate_reference, mixr.results = 1 : i64} {
// CHECK-NEXT:   %c0 = arith.constant 0 : index
// CHECK-NEXT:   %c1 = arith.constant 1 : index
// CHECK-NEXT:   %c4 = arith.constant 4 : index
// CHECK-NEXT:   scf.for %i = %c0 to %c4 step %c1 {
// CHECK-NEXT:     %x_elem = memref.load %x[%i] : memref<4xf32>
// CHECK-NEXT:     %negated = arith.negf %x_elem : f32
// CHECK-NEXT:     memref.store %negated, %output0[%i] : memref<4xf32>
// CHECK-NEXT:   }
// CHECK-NEXT:   func.return
// CHECK-NEXT: }
// CHECK-NEXT: func.func private @negate_reference() attributes {mixr.quoted = [
// CHECK-NEXT:   "func.func @negate_reference(%x: !migraphx.shaped<4xf32, 1>) -> !migraphx.shaped<4xf32, 1> attributes {mixr.reference} {",
// CHECK-NEXT:   "  %y = migraphx.neg %x : <4xf32, 1> -> <4xf32, 1>",
// CHECK-NEXT:   "  func.return %y : !migraphx.shaped<4xf32, 1>",
// CHECK-NEXT:   "}"
// CHECK-NEXT: ]}
