// RUN: mixr-opt %s --split-input-file -p lower-to-loops | filecheck %s

// The maximum and the sum are taken once for each row, before the loop over its columns.
func.func @softmax(
    %x: !migraphx.shaped<3x5xf32, 5x1>
) -> !migraphx.shaped<3x5xf32, 5x1> {
  %y = migraphx.softmax %x {axis = 1}
      : <3x5xf32, 5x1> -> <3x5xf32, 5x1>
  return %y : !migraphx.shaped<3x5xf32, 5x1>
}

// CHECK:      func.func @softmax(%x: memref<3x5xf32>, %output0: memref<3x5xf32>) attributes {mixr.results = 1 : i64} {
// CHECK-NEXT:   %c0 = arith.constant 0 : index
// CHECK-NEXT:   %c1 = arith.constant 1 : index
// CHECK-NEXT:   %c3 = arith.constant 3 : index
// CHECK-NEXT:   %c5 = arith.constant 5 : index
// CHECK-NEXT:   %minus_inf_f32 = arith.constant 0xff800000 : f32
// CHECK-NEXT:   %c0_f32 = arith.constant 0.000000e+00 : f32
// CHECK-NEXT:   %c1_f32 = arith.constant 1.000000e+00 : f32
// CHECK-NEXT:   scf.for %i = %c0 to %c3 step %c1 {
// CHECK-NEXT:     %max = scf.for %r = %c0 to %c5 step %c1 iter_args(%max_so_far = %minus_inf_f32) -> (f32) {
// CHECK-NEXT:       %x_elem = memref.load %x[%i, %r] : memref<3x5xf32>
// CHECK-NEXT:       %max_next = arith.maximumf %max_so_far, %x_elem : f32
// CHECK-NEXT:       scf.yield %max_next : f32
// CHECK-NEXT:     }
// CHECK-NEXT:     %sum = scf.for %r_1 = %c0 to %c5 step %c1 iter_args(%sum_so_far = %c0_f32) -> (f32) {
// CHECK-NEXT:       %x_elem_1 = memref.load %x[%i, %r_1] : memref<3x5xf32>
// CHECK-NEXT:       %difference = arith.subf %x_elem_1, %max : f32
// CHECK-NEXT:       %exp = math.exp %difference : f32
// CHECK-NEXT:       %sum_next = arith.addf %sum_so_far, %exp : f32
// CHECK-NEXT:       scf.yield %sum_next : f32
// CHECK-NEXT:     }
// CHECK-NEXT:     %quotient = arith.divf %c1_f32, %sum : f32
// CHECK-NEXT:     scf.for %j = %c0 to %c5 step %c1 {
// CHECK-NEXT:       %x_elem_2 = memref.load %x[%i, %j] : memref<3x5xf32>
// CHECK-NEXT:       %difference_1 = arith.subf %x_elem_2, %max : f32
// CHECK-NEXT:       %exp_1 = math.exp %difference_1 : f32
// CHECK-NEXT:       %product = arith.mulf %exp_1, %quotient : f32
// CHECK-NEXT:       memref.store %product, %output0[%i, %j] : memref<3x5xf32>
// CHECK-NEXT:     }
// CHECK-NEXT:   }
// CHECK-NEXT:   func.return
// CHECK-NEXT: }

// -----

// A negative index counts from the end, and one that is still out of range clamps.
func.func @gather(
    %table: !migraphx.shaped<10x4xf32, 4x1>,
    %ids: !migraphx.shaped<3xi32, 1>
) -> !migraphx.shaped<3x4xf32, 4x1> {
  %rows = migraphx.gather %table, %ids {axis = 0}
      : <10x4xf32, 4x1>, <3xi32, 1> -> <3x4xf32, 4x1>
  return %rows : !migraphx.shaped<3x4xf32, 4x1>
}

// CHECK:      func.func @gather(%table: memref<10x4xf32>, %ids: memref<3xi32>, %output0: memref<3x4xf32>) attributes {mixr.results = 1 : i64} {
// CHECK-NEXT:   %c0 = arith.constant 0 : index
// CHECK-NEXT:   %c1 = arith.constant 1 : index
// CHECK-NEXT:   %c3 = arith.constant 3 : index
// CHECK-NEXT:   %c4 = arith.constant 4 : index
// CHECK-NEXT:   %c0_i64 = arith.constant 0 : i64
// CHECK-NEXT:   %c9_i64 = arith.constant 9 : i64
// CHECK-NEXT:   %c10_i64 = arith.constant 10 : i64
// CHECK-NEXT:   scf.for %i0 = %c0 to %c3 step %c1 {
// CHECK-NEXT:     %ids_elem = memref.load %ids[%i0] : memref<3xi32>
// CHECK-NEXT:     %ids_i64 = arith.extsi %ids_elem : i32 to i64
// CHECK-NEXT:     %is_slt = arith.cmpi slt, %ids_i64, %c0_i64 : i64
// CHECK-NEXT:     %sum = arith.addi %ids_i64, %c10_i64 : i64
// CHECK-NEXT:     %selected = arith.select %is_slt, %sum, %ids_i64 : i64
// CHECK-NEXT:     %max = arith.maxsi %selected, %c0_i64 : i64
// CHECK-NEXT:     %min = arith.minui %max, %c9_i64 : i64
// CHECK-NEXT:     %min_i32 = arith.trunci %min : i64 to i32
// CHECK-NEXT:     %position = arith.index_cast %min_i32 : i32 to index
// CHECK-NEXT:     scf.for %i1 = %c0 to %c4 step %c1 {
// CHECK-NEXT:       %table_elem = memref.load %table[%position, %i1] : memref<10x4xf32>
// CHECK-NEXT:       memref.store %table_elem, %output0[%i0, %i1] : memref<3x4xf32>
// CHECK-NEXT:     }
// CHECK-NEXT:   }
// CHECK-NEXT:   func.return
// CHECK-NEXT: }

// -----

// Each part is read only where it lies.
func.func @concat(
    %a: !migraphx.shaped<2x3xf32, 3x1>,
    %b: !migraphx.shaped<2x4xf32, 4x1>
) -> !migraphx.shaped<2x7xf32, 7x1> {
  %both = migraphx.concat %a, %b {axis = 1}
      : <2x3xf32, 3x1>, <2x4xf32, 4x1> -> <2x7xf32, 7x1>
  return %both : !migraphx.shaped<2x7xf32, 7x1>
}

// CHECK:      func.func @concat(%a: memref<2x3xf32>, %b: memref<2x4xf32>, %output0: memref<2x7xf32>) attributes {mixr.results = 1 : i64} {
// CHECK-NEXT:   %c0 = arith.constant 0 : index
// CHECK-NEXT:   %c1 = arith.constant 1 : index
// CHECK-NEXT:   %c2 = arith.constant 2 : index
// CHECK-NEXT:   %c3 = arith.constant 3 : index
// CHECK-NEXT:   %c4 = arith.constant 4 : index
// CHECK-NEXT:   %c7 = arith.constant 7 : index
// CHECK-NEXT:   %c0_f32 = arith.constant 0.000000e+00 : f32
// CHECK-NEXT:   scf.for %i0 = %c0 to %c2 step %c1 {
// CHECK-NEXT:     scf.for %i1 = %c0 to %c7 step %c1 {
// CHECK-NEXT:       %i1_inside = arith.cmpi ult, %i1, %c3 : index
// CHECK-NEXT:       %a_elem = scf.if %i1_inside -> (f32) {
// CHECK-NEXT:         %a_elem_1 = memref.load %a[%i0, %i1] : memref<2x3xf32>
// CHECK-NEXT:         scf.yield %a_elem_1 : f32
// CHECK-NEXT:       } else {
// CHECK-NEXT:         scf.yield %c0_f32 : f32
// CHECK-NEXT:       }
// CHECK-NEXT:       %i1_minus3 = arith.subi %i1, %c3 : index
// CHECK-NEXT:       %i1_minus3_inside = arith.cmpi ult, %i1_minus3, %c4 : index
// CHECK-NEXT:       %element = scf.if %i1_minus3_inside -> (f32) {
// CHECK-NEXT:         %b_elem = memref.load %b[%i0, %i1_minus3] : memref<2x4xf32>
// CHECK-NEXT:         scf.yield %b_elem : f32
// CHECK-NEXT:       } else {
// CHECK-NEXT:         scf.yield %a_elem : f32
// CHECK-NEXT:       }
// CHECK-NEXT:       memref.store %element, %output0[%i0, %i1] : memref<2x7xf32>
// CHECK-NEXT:     }
// CHECK-NEXT:   }
// CHECK-NEXT:   func.return
// CHECK-NEXT: }

// -----

// Upstream's cast would give poison where this one saturates. The sign is in an attribute.
func.func @convert(
    %x: !migraphx.shaped<4xf32, 1>
) -> !migraphx.shaped<4xui8, 1> {
  %y = migraphx.convert %x
      : <4xf32, 1> to <4xui8, 1>
  return %y : !migraphx.shaped<4xui8, 1>
}

// CHECK:      func.func private @f32_to_ui8(%x: f32) -> i8 {
// CHECK-NEXT:   %c0_f32 = arith.constant 0.000000e+00 : f32
// CHECK-NEXT:   %c256_f32 = arith.constant 2.560000e+02 : f32
// CHECK-NEXT:   %c255_i8 = arith.constant -1 : i8
// CHECK-NEXT:   %c0_i8 = arith.constant 0 : i8
// CHECK-NEXT:   %truncated = arith.fptoui %x : f32 to i8
// CHECK-NEXT:   %too_high = arith.cmpf oge, %x, %c256_f32 : f32
// CHECK-NEXT:   %capped = arith.select %too_high, %c255_i8, %truncated : i8
// CHECK-NEXT:   %too_low = arith.cmpf ole, %x, %c0_f32 : f32
// CHECK-NEXT:   %clamped = arith.select %too_low, %c0_i8, %capped : i8
// CHECK-NEXT:   %is_nan = arith.cmpf uno, %x, %x : f32
// CHECK-NEXT:   %saturated = arith.select %is_nan, %c0_i8, %clamped : i8
// CHECK-NEXT:   func.return %saturated : i8
// CHECK-NEXT: }
// CHECK-NEXT: func.func @convert(%x: memref<4xf32>, %output0: memref<4xi8> {mixr.tensor = "4xui8, 1"}) attributes {mixr.results = 1 : i64} {
// CHECK-NEXT:   %c0 = arith.constant 0 : index
// CHECK-NEXT:   %c1 = arith.constant 1 : index
// CHECK-NEXT:   %c4 = arith.constant 4 : index
// CHECK-NEXT:   scf.for %i = %c0 to %c4 step %c1 {
// CHECK-NEXT:     %x_elem = memref.load %x[%i] : memref<4xf32>
// CHECK-NEXT:     %x_i8 = func.call @f32_to_ui8(%x_elem) : (f32) -> i8
// CHECK-NEXT:     memref.store %x_i8, %output0[%i] : memref<4xi8>
// CHECK-NEXT:   }
// CHECK-NEXT:   func.return
// CHECK-NEXT: }
