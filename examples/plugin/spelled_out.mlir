// A softplus in built-in ops, for the pass raise-softplus of demo.py.
func.func @spelled_out(%x: !migraphx.shaped<4x8xf32, 8x1>) -> !migraphx.shaped<4x8xf32, 8x1> {
  %exp = migraphx.exp %x : <4x8xf32, 8x1> -> <4x8xf32, 8x1>
  %y = migraphx.log1p %exp : <4x8xf32, 8x1> -> <4x8xf32, 8x1>
  return %y : !migraphx.shaped<4x8xf32, 8x1>
}
