builtin.module {
  func.func @elementwise(%0: !migraphx.shaped<24xf32, 1>, %1: !migraphx.shaped<24xbf16, 1>) -> (!migraphx.shaped<24xf32, 1>, !migraphx.shaped<24xi8, 1>, !migraphx.shaped<24xf8E4M3FN, 1>) {
    %2 = migraphx.tanh %0 : <24xf32, 1> -> <24xf32, 1>
    %3 = migraphx.erf %0 : <24xf32, 1> -> <24xf32, 1>
    %4 = migraphx.mul %2, %3 : <24xf32, 1>, <24xf32, 1> -> <24xf32, 1>
    %5 = migraphx.sigmoid %0 : <24xf32, 1> -> <24xf32, 1>
    %6 = migraphx.convert %1 : <24xbf16, 1> to <24xf32, 1>
    %7 = migraphx.exp %6 : <24xf32, 1> -> <24xf32, 1>
    %8 = migraphx.div %5, %7 : <24xf32, 1>, <24xf32, 1> -> <24xf32, 1>
    %9 = migraphx.add %4, %8 : <24xf32, 1>, <24xf32, 1> -> <24xf32, 1>
    %10 = migraphx.sin %0 : <24xf32, 1> -> <24xf32, 1>
    %11 = migraphx.abs %10 : <24xf32, 1> -> <24xf32, 1>
    %12 = migraphx.sqrt %11 : <24xf32, 1> -> <24xf32, 1>
    %13 = migraphx.add %9, %12 : <24xf32, 1>, <24xf32, 1> -> <24xf32, 1>
    %14 = migraphx.floor %0 : <24xf32, 1> -> <24xf32, 1>
    %15 = migraphx.convert %14 : <24xf32, 1> to <24xi8, 1>
    %16 = migraphx.convert %0 : <24xf32, 1> to <24xf8E4M3FN, 1>
    func.return %13, %15, %16 : !migraphx.shaped<24xf32, 1>, !migraphx.shaped<24xi8, 1>, !migraphx.shaped<24xf8E4M3FN, 1>
  }
}
