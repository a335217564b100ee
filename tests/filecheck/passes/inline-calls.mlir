// RUN: not mixr-opt %s --split-input-file --inline-calls 2>%t | filecheck %s
// RUN: filecheck %s --check-prefix=ERROR < %t

func.func private @minus(%a: !migraphx.shaped<4xf32, 1>, %b: !migraphx.shaped<4xf32, 1>) -> !migraphx.shaped<4xf32, 1> {
  %0 = migraphx.sub %a, %b : <4xf32, 1>, <4xf32, 1> -> <4xf32, 1>
  return %0 : !migraphx.shaped<4xf32, 1>
}

// CHECK-LABEL: @calls_and_launches
// CHECK-NEXT:  %[[A:.*]] = migraphx.sub %y, %x
// CHECK-NEXT:  %[[B:.*]] = migraphx.sub %[[A]], %y
// CHECK-NEXT:  return %[[B]]
func.func @calls_and_launches(%x: !migraphx.shaped<4xf32, 1>, %y: !migraphx.shaped<4xf32, 1>) -> !migraphx.shaped<4xf32, 1> {
  %0 = call @minus(%y, %x) : (!migraphx.shaped<4xf32, 1>, !migraphx.shaped<4xf32, 1>) -> !migraphx.shaped<4xf32, 1>
  %token, %1 = mhal.launch @minus (%0, %y) : (!migraphx.shaped<4xf32, 1>, !migraphx.shaped<4xf32, 1>) -> !migraphx.shaped<4xf32, 1>
  mhal.await %token : !mhal.token
  return %1 : !migraphx.shaped<4xf32, 1>
}

// CHECK-LABEL: @a_wrapper_stays
// CHECK-NEXT:  call @minus(%x, %y)
func.func @a_wrapper_stays(%x: !migraphx.shaped<4xf32, 1>, %y: !migraphx.shaped<4xf32, 1>) -> !migraphx.shaped<4xf32, 1> {
  %0 = call @minus(%x, %y) : (!migraphx.shaped<4xf32, 1>, !migraphx.shaped<4xf32, 1>) -> !migraphx.shaped<4xf32, 1>
  return %0 : !migraphx.shaped<4xf32, 1>
}

// -----

// ERROR: error: @endless calls itself
func.func @endless(%x: !migraphx.shaped<4xf32, 1>) -> !migraphx.shaped<4xf32, 1> {
  %0 = migraphx.neg %x : <4xf32, 1> -> <4xf32, 1>
  %1 = call @endless(%0) : (!migraphx.shaped<4xf32, 1>) -> !migraphx.shaped<4xf32, 1>
  return %1 : !migraphx.shaped<4xf32, 1>
}
