// A layer with two ops of examples/plugin/demo.py. It is one kernel: the roll is in the GEMM's loads, and the
// softplus is in its epilogue.
func.func @layer(%x: !migraphx.shaped<64x96xf16, 96x1>, %w: !migraphx.shaped<96x128xf16, 128x1>)
    -> !migraphx.shaped<64x128xf16, 128x1> {
  %rolled = demo.roll %x {shift = 8} : <64x96xf16, 96x1> -> <64x96xf16, 96x1>
  %product = migraphx.dot %rolled, %w : <64x96xf16, 96x1>, <96x128xf16, 128x1> -> <64x128xf16, 128x1>
  %y = demo.softplus %product {beta = 0.5} : <64x128xf16, 128x1> -> <64x128xf16, 128x1>
  return %y : !migraphx.shaped<64x128xf16, 128x1>
}
