// A linear layer with a ReLU, for any batch and any length.
func.func @linear(%x: !migraphx.shaped<[batch]x[length]x64xf16, [64*length]x64x1>,
                  %w: !migraphx.shaped<64x32xf16, 32x1>)
    -> !migraphx.shaped<[batch]x[length]x32xf16, [32*length]x32x1> {
  %ws = migraphx.multibroadcast %w : <64x32xf16, 32x1> -> <[batch]x64x32xf16, 0x32x1>
  %y = migraphx.dot %x, %ws : <[batch]x[length]x64xf16, [64*length]x64x1>, <[batch]x64x32xf16, 0x32x1>
      -> <[batch]x[length]x32xf16, [32*length]x32x1>
  %z = migraphx.relu %y : <[batch]x[length]x32xf16, [32*length]x32x1>
      -> <[batch]x[length]x32xf16, [32*length]x32x1>
  return %z : !migraphx.shaped<[batch]x[length]x32xf16, [32*length]x32x1>
}
