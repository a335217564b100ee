builtin.module {
  func.func @transposed_convolution(%0: !migraphx.shaped<1x8x5x5xf32, 200x25x5x1>, %1: !migraphx.shaped<8x8x3x3xf32, 72x9x3x1>) -> !migraphx.shaped<1x8x9x9xf32, 648x81x9x1> {
    %2 = migraphx.backwards_data_convolution %0, %1 {dilation = [1, 1], group = 1, padding = [1, 1, 1, 1], stride = [2, 2]} : <1x8x5x5xf32, 200x25x5x1>, <8x8x3x3xf32, 72x9x3x1> -> <1x8x9x9xf32, 648x81x9x1>
    func.return %2 : !migraphx.shaped<1x8x9x9xf32, 648x81x9x1>
  }
}
