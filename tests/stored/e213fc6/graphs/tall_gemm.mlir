builtin.module {
  func.func @tall_gemm(%0: !migraphx.shaped<17024x16xf16, 16x1>, %1: !migraphx.shaped<16x64xf16, 64x1>) -> !migraphx.shaped<17024x64xf16, 64x1> {
    %2 = migraphx.dot %0, %1 : <17024x16xf16, 16x1>, <16x64xf16, 64x1> -> <17024x64xf16, 64x1>
    func.return %2 : !migraphx.shaped<17024x64xf16, 64x1>
  }
}
