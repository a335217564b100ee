// RUN: mixr-opt %s --split-input-file -p lower-to-loops | filecheck %s

// The reshape joins axes that the transpose left apart in memory. No division is needed.
func.func @merge_heads(
    %heads: !migraphx.shaped<4x5x3xf32, 15x3x1>
) -> !migraphx.shaped<5x12xf32, 12x1> {
  %tokens = migraphx.transpose %heads {permutation = [1, 0, 2]}
      : <4x5x3xf32, 15x3x1> -> <5x4x3xf32, 3x15x1>
  %rows = migraphx.reshape %tokens {dims = [5, 12]}
      : <5x4x3xf32, 3x15x1> -> <5x12xf32, 12x1>
  return %rows : !migraphx.shaped<5x12xf32, 12x1>
}

// CHECK:      func.func @merge_heads(%heads: memref<4x5x3xf32>, %output0: memref<5x12xf32>) attributes {mixr.results = 1 : i64} {
// CHECK-NEXT:   %c0 = arith.constant 0 : index
// CHECK-NEXT:   %c1 = arith.constant 1 : index
// CHECK-NEXT:   %c3 = arith.constant 3 : index
// CHECK-NEXT:   %c4 = arith.constant 4 : index
// CHECK-NEXT:   %c5 = arith.constant 5 : index
// CHECK-NEXT:   scf.for %i0 = %c0 to %c5 step %c1 {
// CHECK-NEXT:     scf.for %i1 = %c0 to %c4 step %c1 {
// CHECK-NEXT:       %i1_x3 = arith.muli %i1, %c3 : index
// CHECK-NEXT:       scf.for %i2 = %c0 to %c3 step %c1 {
// CHECK-NEXT:         %heads_elem = memref.load %heads[%i1, %i0, %i2] : memref<4x5x3xf32>
// CHECK-NEXT:         %i1_x3_plus_i2 = arith.addi %i1_x3, %i2 : index
// CHECK-NEXT:         memref.store %heads_elem, %output0[%i0, %i1_x3_plus_i2] : memref<5x12xf32>
// CHECK-NEXT:       }
// CHECK-NEXT:     }
// CHECK-NEXT:   }
// CHECK-NEXT:   func.return
// CHECK-NEXT: }

// -----

// Rows of 3 do not line up with rows of 2, so the source's subscripts are a quotient and a remainder.
func.func @regroup(
    %x: !migraphx.shaped<2x3xf32, 1x2>
) -> !migraphx.shaped<3x2xf32, 2x1> {
  %y = migraphx.reshape %x {dims = [3, 2]}
      : <2x3xf32, 1x2> -> <3x2xf32, 2x1>
  return %y : !migraphx.shaped<3x2xf32, 2x1>
}

// CHECK:      func.func @regroup(%x: memref<2x3xf32, strided<[1, 2]>>, %output0: memref<3x2xf32>) attributes {mixr.results = 1 : i64} {
// CHECK-NEXT:   %c0 = arith.constant 0 : index
// CHECK-NEXT:   %c1 = arith.constant 1 : index
// CHECK-NEXT:   %c2 = arith.constant 2 : index
// CHECK-NEXT:   %c3 = arith.constant 3 : index
// CHECK-NEXT:   scf.for %i0 = %c0 to %c3 step %c1 {
// CHECK-NEXT:     %i0_x2 = arith.muli %i0, %c2 : index
// CHECK-NEXT:     scf.for %i1 = %c0 to %c2 step %c1 {
// CHECK-NEXT:       %i0_x2_plus_i1 = arith.addi %i0_x2, %i1 : index
// CHECK-NEXT:       %i0_x2_plus_i1_div3 = arith.divui %i0_x2_plus_i1, %c3 : index
// CHECK-NEXT:       %i0_x2_plus_i1_mod3 = arith.remui %i0_x2_plus_i1, %c3 : index
// CHECK-NEXT:       %x_elem = memref.load %x[%i0_x2_plus_i1_div3, %i0_x2_plus_i1_mod3] : memref<2x3xf32, strided<[1, 2]>>
// CHECK-NEXT:       memref.store %x_elem, %output0[%i0, %i1] : memref<3x2xf32>
// CHECK-NEXT:     }
// CHECK-NEXT:   }
// CHECK-NEXT:   func.return
// CHECK-NEXT: }
