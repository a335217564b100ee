// RUN: mixr-opt %s -p canonicalize,cse | filecheck %s

// Rows 1 to 4 of rows 2 to 8 are rows 3 to 6.
// CHECK-LABEL: @two_slices_become_one
// CHECK-NEXT:  %b = migraphx.slice %x {axes = [0, 1], ends = [6, 5], starts = [3, 1]}
// CHECK-NEXT:  return %b :
func.func @two_slices_become_one(%x: !migraphx.shaped<9x6xf32, 6x1>) -> !migraphx.shaped<3x4xf32, 4x1> {
  %a = migraphx.slice %x {axes = [0], starts = [2], ends = [8]} : <9x6xf32, 6x1> -> <6x6xf32, 6x1>
  %b = migraphx.slice %a {axes = [1, 0], starts = [1, 1], ends = [5, 4]} : <6x6xf32, 6x1> -> <3x4xf32, 4x1>
  return %b : !migraphx.shaped<3x4xf32, 4x1>
}

// CHECK-LABEL: @equal_ops_merge_once_views_and_converts_have_gone
// CHECK-NEXT:  %a = migraphx.exp %x :
// CHECK-NEXT:  %y = migraphx.add %a, %a :
// CHECK-NEXT:  return %y :
func.func @equal_ops_merge_once_views_and_converts_have_gone(%x: !migraphx.shaped<2x3xf32, 3x1>) -> !migraphx.shaped<2x3xf32, 3x1> {
  %a = migraphx.exp %x : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %t = migraphx.transpose %x {permutation = [1, 0]} : <2x3xf32, 3x1> -> <3x2xf32, 1x3>
  %u = migraphx.transpose %t {permutation = [1, 0]} : <3x2xf32, 1x3> -> <2x3xf32, 3x1>
  %c = migraphx.convert %u : <2x3xf32, 3x1> to <2x3xf32, 3x1>
  %b = migraphx.exp %c : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %y = migraphx.add %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  return %y : !migraphx.shaped<2x3xf32, 3x1>
}

// Each of these converts rounds, so a value would change its number without it.
// CHECK-LABEL: @converts_that_round_stay
// CHECK-NEXT:  migraphx.convert %x {precision = "tf32"}
// CHECK-NEXT:  migraphx.convert %a : <4xf32, 1> to <4xf16, 1>
// CHECK-NEXT:  migraphx.convert %b : <4xf16, 1> to <4xf16, 1>
// CHECK-NEXT:  migraphx.convert %c : <4xf16, 1> to <4xf32, 1>
func.func @converts_that_round_stay(%x: !migraphx.shaped<4xf32, 1>) -> !migraphx.shaped<4xf32, 1> {
  %a = migraphx.convert %x {precision = "tf32"} : <4xf32, 1> to <4xf32, 1>
  %b = migraphx.convert %a : <4xf32, 1> to <4xf16, 1>
  %c = migraphx.convert %b : <4xf16, 1> to <4xf16, 1>
  %d = migraphx.convert %c : <4xf16, 1> to <4xf32, 1>
  return %d : !migraphx.shaped<4xf32, 1>
}

// CHECK-LABEL: @zeros_of_either_sign_stay_apart
// CHECK:       return %plus, %minus :
func.func @zeros_of_either_sign_stay_apart() -> (!migraphx.shaped<1xf32, 1>, !migraphx.shaped<1xf32, 1>) {
  %plus = migraphx.literal(dense<0.0> : tensor<1xf32>) : <1xf32, 1>
  %minus = migraphx.literal(dense<-0.0> : tensor<1xf32>) : <1xf32, 1>
  return %plus, %minus : !migraphx.shaped<1xf32, 1>, !migraphx.shaped<1xf32, 1>
}

// The floor makes %p round to f16. %q stays wide, and would not if it became %p.
// CHECK-LABEL: @a_rounded_value_stays_apart_from_a_wide_one
// CHECK-NEXT:  %p = migraphx.mul %x, %x :
// CHECK-NEXT:  %q = migraphx.mul %x, %x :
// CHECK-NEXT:  %a = migraphx.floor %p :
// CHECK-NEXT:  %b = migraphx.add %q, %q :
func.func @a_rounded_value_stays_apart_from_a_wide_one(%x: !migraphx.shaped<4xf16, 1>) -> (!migraphx.shaped<4xf16, 1>, !migraphx.shaped<4xf16, 1>) {
  %p = migraphx.mul %x, %x : <4xf16, 1>, <4xf16, 1> -> <4xf16, 1>
  %q = migraphx.mul %x, %x : <4xf16, 1>, <4xf16, 1> -> <4xf16, 1>
  %r = migraphx.mul %x, %x : <4xf16, 1>, <4xf16, 1> -> <4xf16, 1>
  %a = migraphx.floor %p : <4xf16, 1> -> <4xf16, 1>
  %b = migraphx.add %q, %r : <4xf16, 1>, <4xf16, 1> -> <4xf16, 1>
  return %a, %b : !migraphx.shaped<4xf16, 1>, !migraphx.shaped<4xf16, 1>
}
