// RUN: mixr-opt %s --fuse | filecheck %s

// CHECK-LABEL: @a_quotient_before_a_floor_is_exact_and_rounded
// CHECK:       %[[Q:.*]] = arith.divf
// CHECK-NOT:   afn
// CHECK-NEXT:  %[[NARROW:.*]] = arith.truncf %[[Q]] : f32 to f16
// CHECK-NEXT:  %[[WIDE:.*]] = arith.extf %[[NARROW]] : f16 to f32
// CHECK-NEXT:  math.floor %[[WIDE]]
func.func @a_quotient_before_a_floor_is_exact_and_rounded(%x: !migraphx.shaped<64xf16, 1>) -> !migraphx.shaped<64xf16, 1> {
  %0 = migraphx.literal(dense<41.0> : tensor<64xf16>) : <64xf16, 1>
  %1 = migraphx.div %x, %0 : <64xf16, 1>, <64xf16, 1> -> <64xf16, 1>
  %2 = migraphx.floor %1 : <64xf16, 1> -> <64xf16, 1>
  return %2 : !migraphx.shaped<64xf16, 1>
}

// CHECK-LABEL: @a_quotient_before_a_smooth_op_is_a_wide_product
// CHECK-NOT:   arith.divf
// CHECK:       %[[Q:.*]] = arith.mulf
// CHECK-NEXT:  math.tanh %[[Q]]
func.func @a_quotient_before_a_smooth_op_is_a_wide_product(%x: !migraphx.shaped<64xf16, 1>) -> !migraphx.shaped<64xf16, 1> {
  %0 = migraphx.literal(dense<41.0> : tensor<64xf16>) : <64xf16, 1>
  %1 = migraphx.div %x, %0 : <64xf16, 1>, <64xf16, 1> -> <64xf16, 1>
  %2 = migraphx.tanh %1 : <64xf16, 1> -> <64xf16, 1>
  return %2 : !migraphx.shaped<64xf16, 1>
}

// CHECK-LABEL: @a_result_is_rounded_for_its_other_use
// CHECK:       %[[P:.*]] = arith.mulf
// CHECK-NEXT:  %[[NARROW:.*]] = arith.truncf %[[P]] : f32 to f16
// CHECK:       %[[WIDE:.*]] = arith.extf %[[NARROW]] : f16 to f32
// CHECK-NEXT:  math.tanh %[[WIDE]]
func.func @a_result_is_rounded_for_its_other_use(%x: !migraphx.shaped<64xf16, 1>) -> (!migraphx.shaped<64xf16, 1>, !migraphx.shaped<64xf16, 1>) {
  %0 = migraphx.mul %x, %x : <64xf16, 1>, <64xf16, 1> -> <64xf16, 1>
  %1 = migraphx.tanh %0 : <64xf16, 1> -> <64xf16, 1>
  return %0, %1 : !migraphx.shaped<64xf16, 1>, !migraphx.shaped<64xf16, 1>
}
