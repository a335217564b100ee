// relu(softmax(q k^T / 8 + bias) v) for 4 heads of 197 tokens, with one bias for all heads.
// It compiles to one kernel, and the scores never reach memory.
func.func @attention(
    %q: !migraphx.shaped<1x4x197x64xf16, 50432x12608x64x1>,
    %k: !migraphx.shaped<1x4x197x64xf16, 50432x12608x64x1>,
    %v: !migraphx.shaped<1x4x197x64xf16, 50432x12608x64x1>,
    %bias: !migraphx.shaped<1x4x197x197xf16, 0x0x197x1>
) -> !migraphx.shaped<1x4x197x64xf16, 50432x12608x64x1> {
  %eighth = migraphx.literal(dense<0.125> : tensor<1xf16>) : <1xf16, 0>
  %scale = migraphx.multibroadcast %eighth {out_lens = [1, 4, 197, 197]}
      : <1xf16, 0> -> <1x4x197x197xf16, 0x0x0x0>
  %kt = migraphx.transpose %k {permutation = [0, 1, 3, 2]}
      : <1x4x197x64xf16, 50432x12608x64x1> -> <1x4x64x197xf16, 50432x12608x1x64>
  %products = migraphx.dot %q, %kt
      : <1x4x197x64xf16, 50432x12608x64x1>, <1x4x64x197xf16, 50432x12608x1x64>
      -> <1x4x197x197xf16, 155236x38809x197x1>
  %scaled = migraphx.mul %products, %scale
      : <1x4x197x197xf16, 155236x38809x197x1>, <1x4x197x197xf16, 0x0x0x0>
      -> <1x4x197x197xf16, 155236x38809x197x1>
  %scores = migraphx.add %scaled, %bias
      : <1x4x197x197xf16, 155236x38809x197x1>, <1x4x197x197xf16, 0x0x197x1>
      -> <1x4x197x197xf16, 155236x38809x197x1>
  %weights = migraphx.softmax %scores {axis = 3}
      : <1x4x197x197xf16, 155236x38809x197x1> -> <1x4x197x197xf16, 155236x38809x197x1>
  %mixed = migraphx.dot %weights, %v
      : <1x4x197x197xf16, 155236x38809x197x1>, <1x4x197x64xf16, 50432x12608x64x1>
      -> <1x4x197x64xf16, 50432x12608x64x1>
  %out = migraphx.relu %mixed
      : <1x4x197x64xf16, 50432x12608x64x1> -> <1x4x197x64xf16, 50432x12608x64x1>
  return %out : !migraphx.shaped<1x4x197x64xf16, 50432x12608x64x1>
}
