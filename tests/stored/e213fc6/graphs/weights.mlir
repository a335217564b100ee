builtin.module {
  func.func @weights(%0: !migraphx.shaped<1x16x12x12xf32, 2304x144x12x1>, %1: !migraphx.shaped<16x16x3x3xf32, 144x9x3x1>) -> !migraphx.shaped<1x16x12x12xf32, 2304x144x12x1> attributes {mixr.inputs = ["image"]} {
    %2 = migraphx.convolution %0, %1 {dilation = [1, 1], group = 1, padding = [1, 1, 1, 1], stride = [1, 1]} : <1x16x12x12xf32, 2304x144x12x1>, <16x16x3x3xf32, 144x9x3x1> -> <1x16x12x12xf32, 2304x144x12x1>
    func.return %2 : !migraphx.shaped<1x16x12x12xf32, 2304x144x12x1>
  }
}
