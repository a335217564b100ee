// A 48x64 RGB image made twice as large, with Keys's cubic filter.
func.func @resize(%image: !migraphx.shaped<1x3x48x64xf32, 9216x3072x64x1>)
    -> !migraphx.shaped<1x3x96x128xf32, 36864x12288x128x1> {
  %large = migraphx.resize %image {
      mode = "cubic", cubic_coeff_a = -0.75, coordinate_transformation_mode = "half_pixel",
      scales = [1.0, 1.0, 2.0, 2.0]
  } : <1x3x48x64xf32, 9216x3072x64x1> -> <1x3x96x128xf32, 36864x12288x128x1>
  return %large : !migraphx.shaped<1x3x96x128xf32, 36864x12288x128x1>
}
