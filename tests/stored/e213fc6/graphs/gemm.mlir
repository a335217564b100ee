builtin.module {
  func.func @gemm(%0: !migraphx.shaped<264x136xf16, 136x1>, %1: !migraphx.shaped<136x256xf16, 256x1>, %2: !migraphx.shaped<264x256xf16, 256x1>) -> !migraphx.shaped<264x256xf16, 256x1> {
    %3 = migraphx.dot %0, %1 : <264x136xf16, 136x1>, <136x256xf16, 256x1> -> <264x256xf16, 256x1>
    %4 = migraphx.add %3, %2 : <264x256xf16, 256x1>, <264x256xf16, 256x1> -> <264x256xf16, 256x1>
    %5 = migraphx.relu %4 : <264x256xf16, 256x1> -> <264x256xf16, 256x1>
    func.return %5 : !migraphx.shaped<264x256xf16, 256x1>
  }
}
