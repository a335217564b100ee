builtin.module {
  func.func @cropped_resize(%0: !migraphx.shaped<2x9x8xf32, 72x8x1>) -> !migraphx.shaped<2x7x11xf32, 77x11x1> {
    %1 = migraphx.resize %0 {coordinate_transformation_mode = "tf_crop_and_resize", extrapolation_value = 3.000000e+00, roi = [0.000000e+00, -2.000000e-01, 1.000000e-01, 1.000000e+00, 9.000000e-01, 1.300000e+00], sizes = [2, 7, 11]} : <2x9x8xf32, 72x8x1> -> <2x7x11xf32, 77x11x1>
    func.return %1 : !migraphx.shaped<2x7x11xf32, 77x11x1>
  }
}
