builtin.module {
  func.func @gemm(%0: !migraphx.shaped<264x136xf16, 136x1>, %1: !migraphx.shaped<136x256xf16, 256x1>, %2: !migraphx.shaped<264x256xf16, 256x1>) -> !migraphx.shaped<264x256xf16, 256x1> {
    %3 = host.buffer %0 : !migraphx.shaped<264x136xf16, 136x1> -> memref<35904xf16>
    %4 = host.buffer %1 : !migraphx.shaped<136x256xf16, 256x1> -> memref<34816xf16>
    %5 = host.buffer %2 : !migraphx.shaped<264x256xf16, 256x1> -> memref<67584xf16>
    %6 = host.alloc -> memref<67584xf16>
    kernel.contract {accumulator = f32, batch = [], columns = [256], depth = [136], rows = [264]} lhs {
      %7 = kernel.load %3 {at = "136*d0 + d2"} : memref<35904xf16> -> f16
      kernel.yield %7 : f16
    } rhs {
      %8 = kernel.load %4 {at = "256*d2 + d1"} : memref<34816xf16> -> f16
      kernel.yield %8 : f16
    } epilogue {
    ^bb0(%total: f32):
      %9 = kernel.load %5 {at = "256*d0 + d1"} : memref<67584xf16> -> f16
      %10 = arith.extf %9 : f16 to f32
      %11 = arith.addf %total, %10 : f32
      %12 = arith.constant 0.000000e+00 : f32
      %13 = arith.maximumf %11, %12 : f32
      %14 = arith.truncf %13 : f32 to f16
      kernel.store %14, %6 {at = "256*d0 + d1"} : f16, memref<67584xf16>
      kernel.yield ()
    }
    %15 = host.result %6 : memref<67584xf16> -> !migraphx.shaped<264x256xf16, 256x1>
    func.return %15 : !migraphx.shaped<264x256xf16, 256x1>
  }
}
