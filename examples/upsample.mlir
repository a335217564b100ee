// Two rows of 4 pixels, made twice as wide by linear interpolation.
func.func @upsample(%x: !migraphx.shaped<2x4xf32, 4x1>) -> !migraphx.shaped<2x8xf32, 8x1> {
  %y = migraphx.resize %x {mode = "linear", scales = [1.0, 2.0]} : <2x4xf32, 4x1> -> <2x8xf32, 8x1>
  return %y : !migraphx.shaped<2x8xf32, 8x1>
}
