// RUN: mixr-opt %s -p lower-to-loops | filecheck %s

// Each query fills one row of weights, and the transpose of k shows only in its subscripts.
func.func @attention(
    %q: !migraphx.shaped<2x5x8xf16, 40x8x1>,
    %k: !migraphx.shaped<2x7x8xf16, 56x8x1>,
    %v: !migraphx.shaped<2x7x4xf16, 28x4x1>
) -> !migraphx.shaped<2x5x4xf16, 20x4x1> {
  %kt = migraphx.transpose %k {permutation = [0, 2, 1]}
      : <2x7x8xf16, 56x8x1> -> <2x8x7xf16, 56x1x8>
  %scores = migraphx.dot %q, %kt
      : <2x5x8xf16, 40x8x1>, <2x8x7xf16, 56x1x8> -> <2x5x7xf16, 35x7x1>
  %weights = migraphx.softmax %scores {axis = 2}
      : <2x5x7xf16, 35x7x1> -> <2x5x7xf16, 35x7x1>
  %out = migraphx.dot %weights, %v
      : <2x5x7xf16, 35x7x1>, <2x7x4xf16, 28x4x1> -> <2x5x4xf16, 20x4x1>
  return %out : !migraphx.shaped<2x5x4xf16, 20x4x1>
}

// CHECK:      func.func @attention(%q: memref<2x5x8xf16>, %k: memref<2x7x8xf16>, %v: memref<2x7x4xf16>, %output0: memref<2x5x4xf16>) attributes {mixr.results = 1 : i64} {
// CHECK-NEXT:   %c0 = arith.constant 0 : index
// CHECK-NEXT:   %c1 = arith.constant 1 : index
// CHECK-NEXT:   %c2 = arith.constant 2 : index
// CHECK-NEXT:   %c4 = arith.constant 4 : index
// CHECK-NEXT:   %c5 = arith.constant 5 : index
// CHECK-NEXT:   %c7 = arith.constant 7 : index
// CHECK-NEXT:   %c8 = arith.constant 8 : index
// CHECK-NEXT:   %minus_inf_f32 = arith.constant 0xff800000 : f32
// CHECK-NEXT:   %c0_f32 = arith.constant 0.000000e+00 : f32
// CHECK-NEXT:   %c1_f32 = arith.constant 1.000000e+00 : f32
// CHECK-NEXT:   %weights = memref.alloc() : memref<7xf32>
// CHECK-NEXT:   scf.for %b = %c0 to %c2 step %c1 {
// CHECK-NEXT:     scf.for %iq = %c0 to %c5 step %c1 {
// CHECK-NEXT:       %row_max = scf.for %kv = %c0 to %c7 step %c1 iter_args(%row_max_so_far = %minus_inf_f32) -> (f32) {
// CHECK-NEXT:         %score = scf.for %d = %c0 to %c8 step %c1 iter_args(%qk_so_far = %c0_f32) -> (f32) {
// CHECK-NEXT:           %q_elem = memref.load %q[%b, %iq, %d] : memref<2x5x8xf16>
// CHECK-NEXT:           %q_f32 = arith.extf %q_elem : f16 to f32
// CHECK-NEXT:           %k_elem = memref.load %k[%b, %kv, %d] : memref<2x7x8xf16>
// CHECK-NEXT:           %k_f32 = arith.extf %k_elem : f16 to f32
// CHECK-NEXT:           %product = arith.mulf %q_f32, %k_f32 : f32
// CHECK-NEXT:           %qk_next = arith.addf %qk_so_far, %product : f32
// CHECK-NEXT:           scf.yield %qk_next : f32
// CHECK-NEXT:         }
// CHECK-NEXT:         memref.store %score, %weights[%kv] : memref<7xf32>
// CHECK-NEXT:         %row_max_next = arith.maximumf %row_max_so_far, %score : f32
// CHECK-NEXT:         scf.yield %row_max_next : f32
// CHECK-NEXT:       }
// CHECK-NEXT:       %row_sum = scf.for %kv_1 = %c0 to %c7 step %c1 iter_args(%row_sum_so_far = %c0_f32) -> (f32) {
// CHECK-NEXT:         %score_1 = memref.load %weights[%kv_1] : memref<7xf32>
// CHECK-NEXT:         %shifted = arith.subf %score_1, %row_max : f32
// CHECK-NEXT:         %weight = math.exp %shifted : f32
// CHECK-NEXT:         memref.store %weight, %weights[%kv_1] : memref<7xf32>
// CHECK-NEXT:         %row_sum_next = arith.addf %row_sum_so_far, %weight : f32
// CHECK-NEXT:         scf.yield %row_sum_next : f32
// CHECK-NEXT:       }
// CHECK-NEXT:       %quotient = arith.divf %c1_f32, %row_sum : f32
// CHECK-NEXT:       scf.for %dv = %c0 to %c4 step %c1 {
// CHECK-NEXT:         %acc = scf.for %kv_2 = %c0 to %c7 step %c1 iter_args(%acc_so_far = %c0_f32) -> (f32) {
// CHECK-NEXT:           %weight_1 = memref.load %weights[%kv_2] : memref<7xf32>
// CHECK-NEXT:           %v_elem = memref.load %v[%b, %kv_2, %dv] : memref<2x7x4xf16>
// CHECK-NEXT:           %v_f32 = arith.extf %v_elem : f16 to f32
// CHECK-NEXT:           %product_1 = arith.mulf %weight_1, %v_f32 : f32
// CHECK-NEXT:           %acc_next = arith.addf %acc_so_far, %product_1 : f32
// CHECK-NEXT:           scf.yield %acc_next : f32
// CHECK-NEXT:         }
// CHECK-NEXT:         %product_2 = arith.mulf %acc, %quotient : f32
// CHECK-NEXT:         %product_f16 = arith.truncf %product_2 : f32 to f16
// CHECK-NEXT:         memref.store %product_f16, %output0[%b, %iq, %dv] : memref<2x5x4xf16>
// CHECK-NEXT:       }
// CHECK-NEXT:     }
// CHECK-NEXT:   }
// CHECK-NEXT:   memref.dealloc %weights : memref<7xf32>
// CHECK-NEXT:   func.return
// CHECK-NEXT: }
