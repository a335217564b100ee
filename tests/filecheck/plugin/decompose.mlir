// RUN: mixr-opt %s --load %examples/plugin/demo.py -p decompose | mixr-opt | filecheck %s

// The second mixr-opt has no plug-in, so nothing of it is left.

// CHECK-LABEL: @softplus
// CHECK-SAME:  mixr.decomposed = ["demo.softplus"]
// CHECK-NEXT:  %[[BETA:.*]] = migraphx.literal(dense<2.000000e+00> : tensor<1xf32>)
// CHECK-NEXT:  %[[SCALED:.*]] = migraphx.mul %x, %[[BETA]] :
// CHECK-NEXT:  %[[RAMP:.*]] = migraphx.relu %[[SCALED]] :
// CHECK-NEXT:  %[[SIZE:.*]] = migraphx.abs %[[SCALED]] :
// CHECK-NEXT:  %[[LOW:.*]] = migraphx.neg %[[SIZE]] :
// CHECK-NEXT:  %[[DECAY:.*]] = migraphx.exp %[[LOW]] :
// CHECK-NEXT:  %[[TAIL:.*]] = migraphx.log1p %[[DECAY]] :
// CHECK-NEXT:  %[[SUM:.*]] = migraphx.add %[[RAMP]], %[[TAIL]] :
// CHECK-NEXT:  %[[AGAIN:.*]] = migraphx.literal(dense<2.000000e+00> : tensor<1xf32>)
// CHECK-NEXT:  %[[Y:.*]] = migraphx.div %[[SUM]], %[[AGAIN]] :
// CHECK-NEXT:  return %[[Y]] :
func.func @softplus(%x: !migraphx.shaped<8xf32, 1>) -> !migraphx.shaped<8xf32, 1> {
  %y = demo.softplus %x {beta = 2.0} : <8xf32, 1> -> <8xf32, 1>
  return %y : !migraphx.shaped<8xf32, 1>
}

// Element 0 of a row comes from element 5. The signature fixes column-major strides.
// CHECK-LABEL: @roll_keeps_the_strides_of_its_result
// CHECK-NEXT:  %[[ROLLED:.*]] = migraphx.reindex %x {map = affine_map<(d0, d1) -> (d0, ((d1 + 5) mod 8))>}
// CHECK-NEXT:  %[[Y:.*]] = migraphx.reshape %[[ROLLED]] {dims = [2, 8]} : <2x8xsi8, 8x1> -> <2x8xsi8, 1x2>
// CHECK-NEXT:  return %[[Y]] :
func.func @roll_keeps_the_strides_of_its_result(%x: !migraphx.shaped<2x8xsi8, 8x1>) -> !migraphx.shaped<2x8xsi8, 1x2> {
  %y = demo.roll %x {shift = 3} : <2x8xsi8, 8x1> -> <2x8xsi8, 1x2>
  return %y : !migraphx.shaped<2x8xsi8, 1x2>
}

// CHECK-LABEL: @logsumexp
// CHECK-NEXT:  %[[TOP:.*]] = migraphx.reduce_max %x {axes = [-1]} : <2x8xf32, 8x1> -> <2x1xf32, 1x1>
// CHECK-NEXT:  %[[SHIFTED:.*]] = migraphx.sub %x, %[[TOP]] :
// CHECK-NEXT:  %[[WEIGHTS:.*]] = migraphx.exp %[[SHIFTED]] :
// CHECK-NEXT:  %[[TOTAL:.*]] = migraphx.reduce_sum %[[WEIGHTS]] {axes = [-1]}
// CHECK-NEXT:  %[[LOG:.*]] = migraphx.log %[[TOTAL]] :
// CHECK-NEXT:  %[[KEPT:.*]] = migraphx.add %[[TOP]], %[[LOG]] :
// CHECK-NEXT:  %[[Y:.*]] = migraphx.reshape %[[KEPT]] {dims = [2]}
// CHECK-NEXT:  return %[[Y]] :
func.func @logsumexp(%x: !migraphx.shaped<2x8xf32, 8x1>) -> !migraphx.shaped<2xf32, 1> {
  %y = demo.logsumexp %x : <2x8xf32, 8x1> -> <2xf32, 1>
  return %y : !migraphx.shaped<2xf32, 1>
}
