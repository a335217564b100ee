builtin.module {
  func.func @transpose(%0: !migraphx.shaped<2x40x48xf16, 1920x48x1>) -> !migraphx.shaped<2x48x40xf16, 1920x40x1> {
    %1 = host.buffer %0 : !migraphx.shaped<2x40x48xf16, 1920x48x1> -> memref<3840xf16>
    %2 = host.alloc -> memref<3840xf16>
    kernel.map_reduce {columns = [], rows = [2, 48, 40]} body {
      %3 = kernel.load %1 {at = "1920*d0 + 48*d2 + d1"} : memref<3840xf16> -> f16
      %4 = arith.extf %3 : f16 to f32
      %5 = arith.constant 0.000000e+00 : f32
      %6 = arith.maximumf %4, %5 : f32
      %7 = arith.truncf %6 : f32 to f16
      kernel.store %7, %2 {at = "1920*d0 + 40*d1 + d2"} : f16, memref<3840xf16>
      kernel.yield ()
    }
    %8 = host.result %2 : memref<3840xf16> -> !migraphx.shaped<2x48x40xf16, 1920x40x1>
    func.return %8 : !migraphx.shaped<2x48x40xf16, 1920x40x1>
  }
}
