builtin.module {
  func.func @int8_gemm(%0: !migraphx.shaped<24x64xi8, 64x1>, %1: !migraphx.shaped<64x32xi8, 32x1>) -> !migraphx.shaped<24x32xi32, 32x1> {
    %2 = migraphx.quant_dot %0, %1 : <24x64xi8, 64x1>, <64x32xi8, 32x1> -> <24x32xi32, 32x1>
    func.return %2 : !migraphx.shaped<24x32xi32, 32x1>
  }
}
