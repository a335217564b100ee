// RUN: mixr-opt %s --split-input-file --outline-stages | filecheck %s

// The first stage computes only the count, so the exponential stays with the slice that uses it.
// CHECK-LABEL: @prefix_stage1
// CHECK-NOT:   migraphx.exp
// CHECK:       migraphx.reduce_sum
// CHECK-LABEL: @prefix_stage2
// CHECK:       migraphx.exp
// CHECK-NEXT:  migraphx.slice
// CHECK-LABEL: func.func @prefix(
// CHECK-NEXT:  call @prefix_stage1
// CHECK-NEXT:  control.read_sizes
// CHECK-NEXT:  control.size_argument
// CHECK-NEXT:  call @prefix_stage2
// CHECK-NEXT:  return
func.func @prefix(%x: !migraphx.shaped<8xf32, 1>, %flags: !migraphx.shaped<8xi64, 1>) -> !migraphx.shaped<[kept?]xf32, 1> {
  %all = migraphx.exp %x : <8xf32, 1> -> <8xf32, 1>
  %count = migraphx.reduce_sum %flags {axes = [0]} : <8xi64, 1> -> <1xi64, 1>
  control.read_sizes %count {sizes = [#migraphx.size<kept?>]} : !migraphx.shaped<1xi64, 1>
  %y = migraphx.slice %all {axes = [0], starts = [0], ends = [#migraphx.size<kept?>]} : <8xf32, 1> -> <[kept?]xf32, 1>
  return %y : !migraphx.shaped<[kept?]xf32, 1>
}

// -----

// One call writes all that a trip yields.
// CHECK-LABEL: func.func @running_sums(
// CHECK-NEXT:  control.loop
// CHECK-NEXT:  ^bb0
// CHECK-NEXT:  %[[A:.*]], %[[B:.*]] = func.call @running_sums_stage1
// CHECK-NEXT:  control.yield %[[A]], %[[B]]
func.func @running_sums(%first: !migraphx.shaped<8xf32, 1>, %rows: !migraphx.shaped<35x8xf32, 8x1>) -> !migraphx.shaped<35x8xf32, 8x1> {
  %last, %all = control.loop %first, %rows {states = 1, trips = 35} body {
  ^bb0(%state: !migraphx.shaped<8xf32, 1>, %row: !migraphx.shaped<8xf32, 1>):
    %next = migraphx.add %state, %row : <8xf32, 1>, <8xf32, 1> -> <8xf32, 1>
    control.yield %next, %next : !migraphx.shaped<8xf32, 1>, !migraphx.shaped<8xf32, 1>
  } : !migraphx.shaped<8xf32, 1>, !migraphx.shaped<35x8xf32, 8x1> -> !migraphx.shaped<8xf32, 1>, !migraphx.shaped<35x8xf32, 8x1>
  return %all : !migraphx.shaped<35x8xf32, 8x1>
}
