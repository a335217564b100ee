builtin.module {
  func.func @attention(%0: !migraphx.shaped<1x130x128xf16, 16640x128x1>, %1: !migraphx.shaped<1x272x128xf16, 34816x128x1>, %2: !migraphx.shaped<1x272x128xf16, 34816x128x1>) -> !migraphx.shaped<1x130x128xf16, 16640x128x1> {
    %3 = migraphx.transpose %1 {permutation = [0, 2, 1]} : <1x272x128xf16, 34816x128x1> -> <1x128x272xf16, 34816x1x128>
    %4 = migraphx.dot %0, %3 : <1x130x128xf16, 16640x128x1>, <1x128x272xf16, 34816x1x128> -> <1x130x272xf16, 35360x272x1>
    %5 = migraphx.literal(dense<1.250000e-01> : tensor<1xf16>) : <1xf16, 1>
    %6 = migraphx.multibroadcast %5 {out_lens = [1, 130, 272]} : <1xf16, 1> -> <1x130x272xf16, 0x0x0>
    %7 = migraphx.mul %4, %6 : <1x130x272xf16, 35360x272x1>, <1x130x272xf16, 0x0x0> -> <1x130x272xf16, 35360x272x1>
    %8 = migraphx.softmax %7 {axis = 2} : <1x130x272xf16, 35360x272x1> -> <1x130x272xf16, 35360x272x1>
    %9 = migraphx.dot %8, %2 : <1x130x272xf16, 35360x272x1>, <1x272x128xf16, 34816x128x1> -> <1x130x128xf16, 16640x128x1>
    func.return %9 : !migraphx.shaped<1x130x128xf16, 16640x128x1>
  }
}
