// Merge 4 heads of 16 into rows of 64, and add a bias. The reshape collapses axes that the
// transpose left apart in memory. All three views fold into the add's index maps: one kernel.
func.func @merge_heads(
    %heads: !migraphx.shaped<2x4x50x16xf16, 3200x800x16x1>, %bias: !migraphx.shaped<64xf16, 1>
) -> !migraphx.shaped<100x64xf16, 64x1> {
  %tokens = migraphx.transpose %heads {permutation = [0, 2, 1, 3]}
      : <2x4x50x16xf16, 3200x800x16x1> -> <2x50x4x16xf16, 3200x16x800x1>
  %rows = migraphx.reshape %tokens {dims = [100, 64]}
      : <2x50x4x16xf16, 3200x16x800x1> -> <100x64xf16, 64x1>
  %biases = migraphx.multibroadcast %bias {out_lens = [100, 64]}
      : <64xf16, 1> -> <100x64xf16, 0x1>
  %out = migraphx.add %rows, %biases : <100x64xf16, 64x1>, <100x64xf16, 0x1> -> <100x64xf16, 64x1>
  return %out : !migraphx.shaped<100x64xf16, 64x1>
}
