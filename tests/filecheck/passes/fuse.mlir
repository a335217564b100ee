// RUN: mixr-opt %s --fuse | filecheck %s

// CHECK-LABEL: @work_on_an_operand_joins_the_dot
// CHECK:       kernel.contract {{.*}} lhs {
// CHECK-NEXT:    kernel.load %x_buffer[512*k + m]
// CHECK-NEXT:    arith.negf
// CHECK-NOT:   kernel.map_reduce
func.func @work_on_an_operand_joins_the_dot(%x: !migraphx.shaped<512x512xf32, 512x1>) -> !migraphx.shaped<512x512xf32, 512x1> {
  %0 = migraphx.neg %x : <512x512xf32, 512x1> -> <512x512xf32, 512x1>
  %1 = migraphx.transpose %0 {permutation = [1, 0]} : <512x512xf32, 512x1> -> <512x512xf32, 512x1>
  %2 = migraphx.dot %1, %x : <512x512xf32, 512x1>, <512x512xf32, 512x1> -> <512x512xf32, 512x1>
  return %2 : !migraphx.shaped<512x512xf32, 512x1>
}

// CHECK-LABEL: @a_softmax_that_is_spelled_out
// CHECK:       kernel.attention {{.*}} softmax query {
// CHECK-NOT:   kernel.{{contract|map_reduce}}
func.func @a_softmax_that_is_spelled_out(%x: !migraphx.shaped<512x512xf32, 512x1>) -> !migraphx.shaped<512x512xf32, 512x1> {
  %0 = migraphx.dot %x, %x : <512x512xf32, 512x1>, <512x512xf32, 512x1> -> <512x512xf32, 512x1>
  %1 = migraphx.reduce_max %0 {axes = [1]} : <512x512xf32, 512x1> -> <512x1xf32, 1x1>
  %2 = migraphx.sub %0, %1 : <512x512xf32, 512x1>, <512x1xf32, 1x1> -> <512x512xf32, 512x1>
  %3 = migraphx.exp %2 : <512x512xf32, 512x1> -> <512x512xf32, 512x1>
  %4 = migraphx.reduce_sum %3 {axes = [1]} : <512x512xf32, 512x1> -> <512x1xf32, 1x1>
  %5 = migraphx.div %3, %4 : <512x512xf32, 512x1>, <512x1xf32, 1x1> -> <512x512xf32, 512x1>
  %6 = migraphx.dot %5, %x : <512x512xf32, 512x1>, <512x512xf32, 512x1> -> <512x512xf32, 512x1>
  return %6 : !migraphx.shaped<512x512xf32, 512x1>
}

// CHECK-LABEL: @a_softmax_over_the_queries_is_no_attention
// CHECK-NOT:   kernel.attention
// CHECK:       kernel.contract
// CHECK:       kernel.map_reduce
// CHECK:       kernel.contract
func.func @a_softmax_over_the_queries_is_no_attention(%x: !migraphx.shaped<512x512xf32, 512x1>) -> !migraphx.shaped<512x512xf32, 512x1> {
  %0 = migraphx.dot %x, %x : <512x512xf32, 512x1>, <512x512xf32, 512x1> -> <512x512xf32, 512x1>
  %1 = migraphx.softmax %0 {axis = 0} : <512x512xf32, 512x1> -> <512x512xf32, 512x1>
  %2 = migraphx.dot %1, %x : <512x512xf32, 512x1>, <512x512xf32, 512x1> -> <512x512xf32, 512x1>
  return %2 : !migraphx.shaped<512x512xf32, 512x1>
}
