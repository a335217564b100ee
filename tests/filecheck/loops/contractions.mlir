// RUN: mixr-opt %s --split-input-file -p lower-to-loops | filecheck %s

// The bias repeats along a stride of 0, so its memref has one row. The relu is in the same nest.
func.func @dot(
    %a: !migraphx.shaped<3x5xf32, 5x1>,
    %b: !migraphx.shaped<5x4xf32, 4x1>,
    %bias: !migraphx.shaped<3x4xf32, 0x1>
) -> !migraphx.shaped<3x4xf32, 4x1> {
  %c = migraphx.dot %a, %b
      : <3x5xf32, 5x1>, <5x4xf32, 4x1> -> <3x4xf32, 4x1>
  %biased = migraphx.add %c, %bias
      : <3x4xf32, 4x1>, <3x4xf32, 0x1> -> <3x4xf32, 4x1>
  %out = migraphx.relu %biased
      : <3x4xf32, 4x1> -> <3x4xf32, 4x1>
  return %out : !migraphx.shaped<3x4xf32, 4x1>
}

// CHECK:      func.func @dot(%a: memref<3x5xf32>, %b: memref<5x4xf32>, %bias: memref<1x4xf32> {mixr.tensor = "3x4xf32, 0x1"}, %output0: memref<3x4xf32>) attributes {mixr.results = 1 : i64} {
// CHECK-NEXT:   %c0 = arith.constant 0 : index
// CHECK-NEXT:   %c1 = arith.constant 1 : index
// CHECK-NEXT:   %c3 = arith.constant 3 : index
// CHECK-NEXT:   %c4 = arith.constant 4 : index
// CHECK-NEXT:   %c5 = arith.constant 5 : index
// CHECK-NEXT:   %c0_f32 = arith.constant 0.000000e+00 : f32
// CHECK-NEXT:   scf.for %m = %c0 to %c3 step %c1 {
// CHECK-NEXT:     scf.for %n = %c0 to %c4 step %c1 {
// CHECK-NEXT:       %acc = scf.for %k = %c0 to %c5 step %c1 iter_args(%acc_so_far = %c0_f32) -> (f32) {
// CHECK-NEXT:         %a_elem = memref.load %a[%m, %k] : memref<3x5xf32>
// CHECK-NEXT:         %b_elem = memref.load %b[%k, %n] : memref<5x4xf32>
// CHECK-NEXT:         %product = arith.mulf %a_elem, %b_elem : f32
// CHECK-NEXT:         %acc_next = arith.addf %acc_so_far, %product : f32
// CHECK-NEXT:         scf.yield %acc_next : f32
// CHECK-NEXT:       }
// CHECK-NEXT:       %bias_elem = memref.load %bias[%c0, %n] : memref<1x4xf32>
// CHECK-NEXT:       %sum = arith.addf %acc, %bias_elem : f32
// CHECK-NEXT:       %max = arith.maximumf %sum, %c0_f32 : f32
// CHECK-NEXT:       memref.store %max, %output0[%m, %n] : memref<3x4xf32>
// CHECK-NEXT:     }
// CHECK-NEXT:   }
// CHECK-NEXT:   func.return
// CHECK-NEXT: }

// -----

// A tap on the padding is skipped, and not multiplied as a zero.
func.func @convolution(
    %x: !migraphx.shaped<2x3x7x6xf32, 126x42x6x1>,
    %w: !migraphx.shaped<4x3x3x2xf32, 18x6x2x1>
) -> !migraphx.shaped<2x4x4x4xf32, 64x16x4x1> {
  %y = migraphx.convolution %x, %w {padding = [1, 0, 1, 0], stride = [2, 1], dilation = [1, 2], group = 1}
      : <2x3x7x6xf32, 126x42x6x1>, <4x3x3x2xf32, 18x6x2x1> -> <2x4x4x4xf32, 64x16x4x1>
  return %y : !migraphx.shaped<2x4x4x4xf32, 64x16x4x1>
}

// CHECK:      func.func @convolution(%x: memref<2x3x7x6xf32>, %w: memref<4x3x3x2xf32>, %output0: memref<2x4x4x4xf32>) attributes {mixr.results = 1 : i64} {
// CHECK-NEXT:   %c0 = arith.constant 0 : index
// CHECK-NEXT:   %c1 = arith.constant 1 : index
// CHECK-NEXT:   %c2 = arith.constant 2 : index
// CHECK-NEXT:   %c3 = arith.constant 3 : index
// CHECK-NEXT:   %c4 = arith.constant 4 : index
// CHECK-NEXT:   %c7 = arith.constant 7 : index
// CHECK-NEXT:   %c0_f32 = arith.constant 0.000000e+00 : f32
// CHECK-NEXT:   scf.for %n = %c0 to %c2 step %c1 {
// CHECK-NEXT:     scf.for %oc = %c0 to %c4 step %c1 {
// CHECK-NEXT:       scf.for %oh = %c0 to %c4 step %c1 {
// CHECK-NEXT:         %oh_x2 = arith.muli %oh, %c2 : index
// CHECK-NEXT:         %oh_x2_minus1 = arith.subi %oh_x2, %c1 : index
// CHECK-NEXT:         scf.for %ow = %c0 to %c4 step %c1 {
// CHECK-NEXT:           %acc = scf.for %ic = %c0 to %c3 step %c1 iter_args(%acc_so_far = %c0_f32) -> (f32) {
// CHECK-NEXT:             %acc_1 = scf.for %kh = %c0 to %c3 step %c1 iter_args(%acc_so_far_1 = %acc_so_far) -> (f32) {
// CHECK-NEXT:               %ih = arith.addi %oh_x2_minus1, %kh : index
// CHECK-NEXT:               %ih_inside = arith.cmpi ult, %ih, %c7 : index
// CHECK-NEXT:               %acc_2 = scf.for %kw = %c0 to %c2 step %c1 iter_args(%acc_so_far_2 = %acc_so_far_1) -> (f32) {
// CHECK-NEXT:                 %kw_x2 = arith.muli %kw, %c2 : index
// CHECK-NEXT:                 %iw = arith.addi %ow, %kw_x2 : index
// CHECK-NEXT:                 %acc_3 = scf.if %ih_inside -> (f32) {
// CHECK-NEXT:                   %x_elem = memref.load %x[%n, %ic, %ih, %iw] : memref<2x3x7x6xf32>
// CHECK-NEXT:                   %w_elem = memref.load %w[%oc, %ic, %kh, %kw] : memref<4x3x3x2xf32>
// CHECK-NEXT:                   %product = arith.mulf %x_elem, %w_elem : f32
// CHECK-NEXT:                   %acc_next = arith.addf %acc_so_far_2, %product : f32
// CHECK-NEXT:                   scf.yield %acc_next : f32
// CHECK-NEXT:                 } else {
// CHECK-NEXT:                   scf.yield %acc_so_far_2 : f32
// CHECK-NEXT:                 }
// CHECK-NEXT:                 scf.yield %acc_3 : f32
// CHECK-NEXT:               }
// CHECK-NEXT:               scf.yield %acc_2 : f32
// CHECK-NEXT:             }
// CHECK-NEXT:             scf.yield %acc_1 : f32
// CHECK-NEXT:           }
// CHECK-NEXT:           memref.store %acc, %output0[%n, %oc, %oh, %ow] : memref<2x4x4x4xf32>
// CHECK-NEXT:         }
// CHECK-NEXT:       }
// CHECK-NEXT:     }
// CHECK-NEXT:   }
// CHECK-NEXT:   func.return
// CHECK-NEXT: }
