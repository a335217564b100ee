builtin.module {
  func.func @softmax(%0: !migraphx.shaped<2x4104xf16, 4104x1>) -> !migraphx.shaped<2x4104xf16, 4104x1> {
    %1 = host.buffer %0 : !migraphx.shaped<2x4104xf16, 4104x1> -> memref<8208xf16>
    %2 = host.alloc -> memref<8208xf16>
    kernel.map_reduce {columns = [4104], reduced = [4104], rows = [2]} body {
      %3 = kernel.load %1 {at = "4104*d0 + d1"} : memref<8208xf16> -> f16
      %4 = arith.extf %3 : f16 to f32
      %5 = kernel.load %1 {at = "4104*d0 + r0"} : memref<8208xf16> -> f16
      %6 = arith.extf %5 : f16 to f32
      %7 = kernel.reduce %6 {combiner = "arith.maximumf", over = ["r0"]} : f32 -> f32
      %8 = arith.subf %4, %7 : f32
      %9 = math.exp %8 fastmath<afn> : f32
      %10 = arith.constant 1.000000e+00 : f32
      %11 = arith.subf %6, %7 : f32
      %12 = math.exp %11 fastmath<afn> : f32
      %13 = kernel.reduce %12 {combiner = "arith.addf", over = ["r0"]} : f32 -> f32
      %14 = arith.divf %10, %13 : f32
      %15 = arith.mulf %9, %14 : f32
      %16 = arith.truncf %15 : f32 to f16
      kernel.store %16, %2 {at = "4104*d0 + d1"} : f16, memref<8208xf16>
      kernel.yield ()
    }
    %17 = host.result %2 : memref<8208xf16> -> !migraphx.shaped<2x4104xf16, 4104x1>
    func.return %17 : !migraphx.shaped<2x4104xf16, 4104x1>
  }
}
