builtin.module {
  func.func @nibbles(%0: !migraphx.shaped<4x8xi8, 8x1>, %1: !migraphx.shaped<4x16xf16, 16x1>) -> !migraphx.shaped<4x16xf16, 16x1> {
    %2 = migraphx.unpack %0 {axis = 1} : <4x8xi8, 8x1> -> <4x16xi8, 16x1>
    %3 = migraphx.dequantizelinear %2, %1 : <4x16xi8, 16x1>, <4x16xf16, 16x1> -> <4x16xf16, 16x1>
    func.return %3 : !migraphx.shaped<4x16xf16, 16x1>
  }
}
