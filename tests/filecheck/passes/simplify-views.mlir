// RUN: mixr-opt %s --simplify-views | filecheck %s

// These permutations do not commute. The wrong order gives [2, 0, 1].
// CHECK-LABEL: @two_transposes_become_one
// CHECK-NEXT:  %[[Y:.*]] = migraphx.transpose %x {permutation = [1, 2, 0]}
// CHECK-NEXT:  return %[[Y]]
func.func @two_transposes_become_one(%x: !migraphx.shaped<2x3x4xf16, 12x4x1>) -> !migraphx.shaped<3x4x2xf16, 4x1x12> {
  %a = migraphx.transpose %x {permutation = [1, 0, 2]} : <2x3x4xf16, 12x4x1> -> <3x2x4xf16, 4x12x1>
  %b = migraphx.transpose %a {permutation = [0, 2, 1]} : <3x2x4xf16, 4x12x1> -> <3x4x2xf16, 4x1x12>
  return %b : !migraphx.shaped<3x4x2xf16, 4x1x12>
}

// CHECK-LABEL: @a_reshape_and_its_inverse_vanish
// CHECK-NEXT:  return %x
func.func @a_reshape_and_its_inverse_vanish(%x: !migraphx.shaped<2x3xf16, 3x1>) -> !migraphx.shaped<2x3xf16, 3x1> {
  %a = migraphx.reshape %x {dims = [-1]} : <2x3xf16, 3x1> -> <6xf16, 1>
  %b = migraphx.reshape %a {dims = [2, 3]} : <6xf16, 1> -> <2x3xf16, 3x1>
  return %b : !migraphx.shaped<2x3xf16, 3x1>
}

// CHECK-LABEL: @a_square_transpose_stays
// CHECK-NEXT:  migraphx.transpose
func.func @a_square_transpose_stays(%x: !migraphx.shaped<3x3xf16, 3x1>) -> !migraphx.shaped<3x3xf16, 3x1> {
  %a = migraphx.transpose %x {permutation = [1, 0]} : <3x3xf16, 3x1> -> <3x3xf16, 3x1>
  return %a : !migraphx.shaped<3x3xf16, 3x1>
}

// CHECK-LABEL: @a_view_that_gives_a_result_its_strides_stays
// CHECK-NEXT:  migraphx.reshape
func.func @a_view_that_gives_a_result_its_strides_stays(%x: !migraphx.shaped<2x3xf16, 1x2>) -> !migraphx.shaped<2x3xf16, 3x1> {
  %a = migraphx.reshape %x {dims = [2, 3]} : <2x3xf16, 1x2> -> <2x3xf16, 3x1>
  return %a : !migraphx.shaped<2x3xf16, 3x1>
}

// CHECK-LABEL: @two_swapped_slices_are_a_roll
// CHECK-NEXT:  migraphx.reindex %x {map = affine_map<(d0, d1) -> (d0, ((d1 + 2) mod 5))>}
func.func @two_swapped_slices_are_a_roll(%x: !migraphx.shaped<3x5xf16, 5x1>) -> !migraphx.shaped<3x5xf16, 5x1> {
  %a = migraphx.slice %x {axes = [1], starts = [2], ends = [5]} : <3x5xf16, 5x1> -> <3x3xf16, 5x1>
  %b = migraphx.slice %x {axes = [1], starts = [0], ends = [2]} : <3x5xf16, 5x1> -> <3x2xf16, 5x1>
  %c = migraphx.concat %a, %b {axis = 1} : <3x3xf16, 5x1>, <3x2xf16, 5x1> -> <3x5xf16, 5x1>
  return %c : !migraphx.shaped<3x5xf16, 5x1>
}

// CHECK-LABEL: @slices_that_overlap_are_no_roll
// CHECK:       migraphx.concat
func.func @slices_that_overlap_are_no_roll(%x: !migraphx.shaped<3x5xf16, 5x1>) -> !migraphx.shaped<3x5xf16, 5x1> {
  %a = migraphx.slice %x {axes = [1], starts = [2], ends = [5]} : <3x5xf16, 5x1> -> <3x3xf16, 5x1>
  %b = migraphx.slice %x {axes = [1], starts = [1], ends = [3]} : <3x5xf16, 5x1> -> <3x2xf16, 5x1>
  %c = migraphx.concat %a, %b {axis = 1} : <3x3xf16, 5x1>, <3x2xf16, 5x1> -> <3x5xf16, 5x1>
  return %c : !migraphx.shaped<3x5xf16, 5x1>
}
