// RUN: mixr-opt %s -p fold-quantization | filecheck %s

// The zero point leaves the sum as 3 times each column's total, and the scales leave it as their product.
// CHECK-LABEL: @a_dot_multiplies_levels(
// CHECK:       migraphx.reduce_sum
// CHECK:       %[[SUM:.*]] = migraphx.quant_dot %a, %b
// CHECK-NEXT:  %[[CENTRED:.*]] = migraphx.sub %[[SUM]]
// CHECK:       %[[Y:.*]] = migraphx.dequantizelinear %[[CENTRED]]
// CHECK-NEXT:  return %[[Y]]
func.func @a_dot_multiplies_levels(%a: !migraphx.shaped<4x32xsi8, 32x1>, %b: !migraphx.shaped<32x8xsi8, 8x1>, %rows: !migraphx.shaped<4x1xf32, 1x1>, %columns: !migraphx.shaped<1x8xf32, 8x1>) -> !migraphx.shaped<4x8xf32, 8x1> {
  %zero = migraphx.literal(dense<3> : tensor<1xsi8>) : <1xsi8, 1>
  %x = migraphx.dequantizelinear %a, %rows, %zero : <4x32xsi8, 32x1>, <4x1xf32, 1x1>, <1xsi8, 1> -> <4x32xf32, 32x1>
  %w = migraphx.dequantizelinear %b, %columns : <32x8xsi8, 8x1>, <1x8xf32, 8x1> -> <32x8xf32, 8x1>
  %y = migraphx.dot %x, %w : <4x32xf32, 32x1>, <32x8xf32, 8x1> -> <4x8xf32, 8x1>
  return %y : !migraphx.shaped<4x8xf32, 8x1>
}

// CHECK-LABEL: @a_scale_for_each_term_stays(
// CHECK:       migraphx.dot
func.func @a_scale_for_each_term_stays(%a: !migraphx.shaped<8x8xsi8, 8x1>, %columns: !migraphx.shaped<1x8xf32, 8x1>) -> !migraphx.shaped<8x8xf32, 8x1> {
  %x = migraphx.dequantizelinear %a, %columns : <8x8xsi8, 8x1>, <1x8xf32, 8x1> -> <8x8xf32, 8x1>
  %y = migraphx.dot %x, %x : <8x8xf32, 8x1>, <8x8xf32, 8x1> -> <8x8xf32, 8x1>
  return %y : !migraphx.shaped<8x8xf32, 8x1>
}
