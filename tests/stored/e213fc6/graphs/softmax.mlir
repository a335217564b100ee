builtin.module {
  func.func @softmax(%0: !migraphx.shaped<2x4104xf16, 4104x1>) -> !migraphx.shaped<2x4104xf16, 4104x1> {
    %1 = migraphx.softmax %0 {axis = 1} : <2x4104xf16, 4104x1> -> <2x4104xf16, 4104x1>
    func.return %1 : !migraphx.shaped<2x4104xf16, 4104x1>
  }
}
