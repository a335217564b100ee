builtin.module {
  func.func @gemm_gemm(%0: !migraphx.shaped<40x16xf16, 16x1>, %1: !migraphx.shaped<16x48xf16, 48x1>, %2: !migraphx.shaped<48x16xf16, 16x1>) -> !migraphx.shaped<40x16xf16, 16x1> {
    %3 = host.buffer %0 : !migraphx.shaped<40x16xf16, 16x1> -> memref<640xf16>
    %4 = host.buffer %1 : !migraphx.shaped<16x48xf16, 48x1> -> memref<768xf16>
    %5 = host.buffer %2 : !migraphx.shaped<48x16xf16, 16x1> -> memref<768xf16>
    %6 = host.alloc -> memref<640xf16>
    kernel.attention {accumulator = f32, batch = [], columns = [16], depth = [16], keys = [48], product_type = f32, rows = [40]} query {
      %7 = kernel.load %3 {at = "16*d0 + d3"} : memref<640xf16> -> f16
      kernel.yield %7 : f16
    } key {
      %8 = kernel.load %4 {at = "48*d3 + d2"} : memref<768xf16> -> f16
      kernel.yield %8 : f16
    } value {
      %9 = kernel.load %5 {at = "16*d2 + d1"} : memref<768xf16> -> f16
      kernel.yield %9 : f16
    } score {
    ^bb0(%product: f32):
      %10 = arith.constant 0.000000e+00 : f32
      %11 = arith.maximumf %product, %10 : f32
      kernel.yield %11 : f32
    } epilogue {
    ^bb0(%total: f32, %maximum: f32, %sum: f32):
      %12 = arith.truncf %total : f32 to f16
      kernel.store %12, %6 {at = "16*d0 + d1"} : f16, memref<640xf16>
      kernel.yield ()
    }
    %13 = host.result %6 : memref<640xf16> -> !migraphx.shaped<40x16xf16, 16x1>
    func.return %13 : !migraphx.shaped<40x16xf16, 16x1>
  }
}
