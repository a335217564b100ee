builtin.module {
  func.func @reduced_gemm(%0: !migraphx.shaped<70x24xf16, 24x1>, %1: !migraphx.shaped<24x48xf16, 48x1>) -> !migraphx.shaped<70x1xf16, 1x1> {
    %2 = migraphx.dot %0, %1 : <70x24xf16, 24x1>, <24x48xf16, 48x1> -> <70x48xf16, 48x1>
    %3 = migraphx.abs %2 : <70x48xf16, 48x1> -> <70x48xf16, 48x1>
    %4 = migraphx.reduce_sum %3 {axes = [1]} : <70x48xf16, 48x1> -> <70x1xf16, 1x1>
    func.return %4 : !migraphx.shaped<70x1xf16, 1x1>
  }
}
