builtin.module {
  func.func @tall_resize(%0: !migraphx.shaped<4x600x16xf32, 9600x16x1>) -> !migraphx.shaped<4x1200x32xf32, 38400x32x1> {
    %1 = migraphx.resize %0 {mode = "linear", scales = [1.000000e+00, 2.000000e+00, 2.000000e+00]} : <4x600x16xf32, 9600x16x1> -> <4x1200x32xf32, 38400x32x1>
    func.return %1 : !migraphx.shaped<4x1200x32xf32, 38400x32x1>
  }
}
