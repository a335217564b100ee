// RUN: mixr-opt %s --load %examples/plugin/demo.py --split-input-file --verify-diagnostics

func.func @the_shape_rule_refuses_integers(%x: !migraphx.shaped<2x8xsi8, 8x1>) {
  // expected-error @+1 {{demo.logsumexp needs rows of floats}}
  %y = demo.logsumexp %x : <2x8xsi8, 8x1> -> <2xsi8, 1>
  return
}

// -----

func.func @the_result_is_what_the_rule_gives(%x: !migraphx.shaped<2x8xf32, 8x1>) {
  // expected-error @+1 {{demo.logsumexp gives 2xf32, but its result is declared as 2x1xf32}}
  %y = demo.logsumexp %x : <2x8xf32, 8x1> -> <2x1xf32, 1x1>
  return
}

// -----

func.func @a_property_is_missing(%x: !migraphx.shaped<8xf32, 1>) {
  // expected-error @+1 {{'beta'}}
  %y = demo.softplus %x : <8xf32, 1> -> <8xf32, 1>
  return
}
