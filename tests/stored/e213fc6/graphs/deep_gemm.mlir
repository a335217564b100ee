builtin.module {
  func.func @deep_gemm(%0: !migraphx.shaped<1088x64xf16, 64x1>, %1: !migraphx.shaped<1088x64xf16, 64x1>) -> !migraphx.shaped<64x64xf16, 64x1> {
    %2 = migraphx.transpose %0 {permutation = [1, 0]} : <1088x64xf16, 64x1> -> <64x1088xf16, 1x64>
    %3 = migraphx.dot %2, %1 : <64x1088xf16, 1x64>, <1088x64xf16, 64x1> -> <64x64xf16, 64x1>
    func.return %3 : !migraphx.shaped<64x64xf16, 64x1>
  }
}
