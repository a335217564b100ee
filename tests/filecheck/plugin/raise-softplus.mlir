// RUN: mixr-opt %s --load %examples/plugin/demo.py -p raise-softplus,canonicalize | filecheck %s

// CHECK-LABEL: @log1p_of_exp_becomes_one_op
// CHECK-NEXT:  %y = demo.softplus %x {beta = 1.000000e+00} : <8xf32, 1> -> <8xf32, 1>
// CHECK-NEXT:  return %y :
func.func @log1p_of_exp_becomes_one_op(%x: !migraphx.shaped<8xf32, 1>) -> !migraphx.shaped<8xf32, 1> {
  %exp = migraphx.exp %x : <8xf32, 1> -> <8xf32, 1>
  %y = migraphx.log1p %exp : <8xf32, 1> -> <8xf32, 1>
  return %y : !migraphx.shaped<8xf32, 1>
}

// CHECK-LABEL: @log1p_of_an_argument_stays
// CHECK-NEXT:  %y = migraphx.log1p %x :
func.func @log1p_of_an_argument_stays(%x: !migraphx.shaped<8xf32, 1>) -> !migraphx.shaped<8xf32, 1> {
  %y = migraphx.log1p %x : <8xf32, 1> -> <8xf32, 1>
  return %y : !migraphx.shaped<8xf32, 1>
}
