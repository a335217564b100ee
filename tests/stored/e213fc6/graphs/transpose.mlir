builtin.module {
  func.func @transpose(%0: !migraphx.shaped<2x40x48xf16, 1920x48x1>) -> !migraphx.shaped<2x48x40xf16, 1920x40x1> {
    %1 = migraphx.transpose %0 {permutation = [0, 2, 1]} : <2x40x48xf16, 1920x48x1> -> <2x48x40xf16, 1920x1x48>
    %2 = migraphx.relu %1 : <2x48x40xf16, 1920x1x48> -> <2x48x40xf16, 1920x40x1>
    func.return %2 : !migraphx.shaped<2x48x40xf16, 1920x40x1>
  }
}
