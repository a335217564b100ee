builtin.module {
  func.func @cubic_resize(%0: !migraphx.shaped<1x2x36x20xf32, 1440x720x20x1>) -> !migraphx.shaped<1x2x72x34xf32, 4896x2448x34x1> {
    %1 = migraphx.resize %0 {mode = "cubic", scales = [1.000000e+00, 1.000000e+00, 2.000000e+00, 1.700000e+00]} : <1x2x36x20xf32, 1440x720x20x1> -> <1x2x72x34xf32, 4896x2448x34x1>
    func.return %1 : !migraphx.shaped<1x2x72x34xf32, 4896x2448x34x1>
  }
}
