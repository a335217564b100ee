builtin.module {
  func.func @gemm_gemm(%0: !migraphx.shaped<40x16xf16, 16x1>, %1: !migraphx.shaped<16x48xf16, 48x1>, %2: !migraphx.shaped<48x16xf16, 16x1>) -> !migraphx.shaped<40x16xf16, 16x1> {
    %3 = migraphx.dot %0, %1 : <40x16xf16, 16x1>, <16x48xf16, 48x1> -> <40x48xf16, 48x1>
    %4 = migraphx.relu %3 : <40x48xf16, 48x1> -> <40x48xf16, 48x1>
    %5 = migraphx.dot %4, %2 : <40x48xf16, 48x1>, <48x16xf16, 16x1> -> <40x16xf16, 16x1>
    func.return %5 : !migraphx.shaped<40x16xf16, 16x1>
  }
}
