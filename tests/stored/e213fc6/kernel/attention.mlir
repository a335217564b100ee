builtin.module {
  func.func @attention(%0: !migraphx.shaped<1x130x128xf16, 16640x128x1>, %1: !migraphx.shaped<1x272x128xf16, 34816x128x1>, %2: !migraphx.shaped<1x272x128xf16, 34816x128x1>) -> !migraphx.shaped<1x130x128xf16, 16640x128x1> {
    %3 = host.buffer %0 : !migraphx.shaped<1x130x128xf16, 16640x128x1> -> memref<16640xf16>
    %4 = host.buffer %1 : !migraphx.shaped<1x272x128xf16, 34816x128x1> -> memref<34816xf16>
    %5 = host.buffer %2 : !migraphx.shaped<1x272x128xf16, 34816x128x1> -> memref<34816xf16>
    %6 = host.alloc -> memref<16640xf16>
    kernel.attention {accumulator = f32, batch = [], columns = [128], depth = [128], keys = [272], product_type = f32, rows = [130], softmax} query {
      %7 = kernel.load %3 {at = "128*d0 + d3"} : memref<16640xf16> -> f16
      kernel.yield %7 : f16
    } key {
      %8 = kernel.load %4 {at = "128*d2 + d3"} : memref<34816xf16> -> f16
      kernel.yield %8 : f16
    } value {
      %9 = kernel.load %5 {at = "128*d2 + d1"} : memref<34816xf16> -> f16
      kernel.yield %9 : f16
    } score {
    ^bb0(%product: f32):
      %10 = arith.constant 1.250000e-01 : f32
      %11 = arith.mulf %product, %10 : f32
      kernel.yield %11 : f32
    } epilogue {
    ^bb0(%total: f32, %maximum: f32, %sum: f32):
      %12 = arith.constant 1.000000e+00 : f32
      %13 = arith.divf %12, %sum : f32
      %14 = arith.mulf %total, %13 : f32
      %15 = arith.truncf %14 : f32 to f16
      kernel.store %15, %6 {at = "128*d0 + d1"} : f16, memref<16640xf16>
      kernel.yield ()
    }
    %16 = host.result %6 : memref<16640xf16> -> !migraphx.shaped<1x130x128xf16, 16640x128x1>
    func.return %16 : !migraphx.shaped<1x130x128xf16, 16640x128x1>
  }
}
