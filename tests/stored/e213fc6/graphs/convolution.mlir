builtin.module {
  func.func @convolution(%0: !migraphx.shaped<2x9x10x32xf16, 2880x320x32x1>, %1: !migraphx.shaped<32x3x3x32xf16, 288x96x32x1>) -> !migraphx.shaped<2x9x10x32xf16, 2880x320x32x1> {
    %2 = migraphx.transpose %0 {permutation = [0, 3, 1, 2]} : <2x9x10x32xf16, 2880x320x32x1> -> <2x32x9x10xf16, 2880x1x320x32>
    %3 = migraphx.transpose %1 {permutation = [0, 3, 1, 2]} : <32x3x3x32xf16, 288x96x32x1> -> <32x32x3x3xf16, 288x1x96x32>
    %4 = migraphx.convolution %2, %3 {dilation = [1, 1], group = 1, padding = [1, 1, 1, 1], stride = [1, 1]} : <2x32x9x10xf16, 2880x1x320x32>, <32x32x3x3xf16, 288x1x96x32> -> <2x32x9x10xf16, 2880x90x10x1>
    %5 = migraphx.transpose %4 {permutation = [0, 2, 3, 1]} : <2x32x9x10xf16, 2880x90x10x1> -> <2x9x10x32xf16, 2880x10x1x90>
    %6 = migraphx.reshape %5 {dims = [2, 9, 10, 32]} : <2x9x10x32xf16, 2880x10x1x90> -> <2x9x10x32xf16, 2880x320x32x1>
    func.return %6 : !migraphx.shaped<2x9x10x32xf16, 2880x320x32x1>
  }
}
