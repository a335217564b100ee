builtin.module {
  func.func @nibbles(%0: !migraphx.shaped<4x8xi8, 8x1>, %1: !migraphx.shaped<4x16xf16, 16x1>) -> !migraphx.shaped<4x16xf16, 16x1> {
    %2 = host.buffer %0 : !migraphx.shaped<4x8xi8, 8x1> -> memref<32xi8>
    %3 = host.buffer %1 : !migraphx.shaped<4x16xf16, 16x1> -> memref<64xf16>
    %4 = host.alloc -> memref<64xf16>
    kernel.map_reduce {columns = [], rows = [4, 8, 2]} body {
      %5 = kernel.load %2 {at = "8*d0 + d1"} : memref<32xi8> -> i8
      %6 = kernel.index {at = "-4*d2 + 4"} -> i32
      %7 = arith.trunci %6 : i32 to i8
      %8 = arith.shli %5, %7 : i8
      %9 = arith.constant 4 : i8
      %10 = arith.shrsi %8, %9 : i8
      %11 = arith.sitofp %10 : i8 to f32
      %12 = kernel.load %3 {at = "16*d0 + 2*d1 + d2"} : memref<64xf16> -> f16
      %13 = arith.extf %12 : f16 to f32
      %14 = arith.mulf %11, %13 : f32
      %15 = arith.truncf %14 : f32 to f16
      kernel.store %15, %4 {at = "16*d0 + 2*d1 + d2"} : f16, memref<64xf16>
      kernel.yield ()
    }
    %16 = host.result %4 : memref<64xf16> -> !migraphx.shaped<4x16xf16, 16x1>
    func.return %16 : !migraphx.shaped<4x16xf16, 16x1>
  }
}
