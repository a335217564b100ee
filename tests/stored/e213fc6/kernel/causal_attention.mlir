builtin.module {
  func.func @rock_attention(%0: !migraphx.shaped<2x40x16xf16, 640x16x1>, %1: !migraphx.shaped<2x16x72xf16, 1152x72x1>, %2: !migraphx.shaped<2x72x16xf16, 1152x16x1>, %3: !migraphx.shaped<2x40x72xf16, 2880x72x1>) -> (!migraphx.shaped<2x40xf16, 40x1>, !migraphx.shaped<2x40x16xf16, 640x16x1>) attributes {kernel} {
    %4 = host.buffer %0 : !migraphx.shaped<2x40x16xf16, 640x16x1> -> memref<1280xf16>
    %5 = host.buffer %1 : !migraphx.shaped<2x16x72xf16, 1152x72x1> -> memref<2304xf16>
    %6 = host.buffer %2 : !migraphx.shaped<2x72x16xf16, 1152x16x1> -> memref<2304xf16>
    %7 = host.buffer %3 : !migraphx.shaped<2x40x72xf16, 2880x72x1> -> memref<5760xf16>
    %8 = host.alloc -> memref<80xf16>
    %9 = host.alloc -> memref<1280xf16>
    kernel.attention {accumulator = f32, batch = [2], columns = [16], depth = [16], keys = [72], product_type = f32, rows = [40], softmax} query {
      %10 = kernel.load %4 {at = "640*d0 + 16*d1 + d4"} : memref<1280xf16> -> f16
      kernel.yield %10 : f16
    } key {
      %11 = kernel.load %5 {at = "1152*d0 + 72*d4 + d3"} : memref<2304xf16> -> f16
      kernel.yield %11 : f16
    } value {
      %12 = kernel.load %6 {at = "1152*d0 + 16*d3 + d2"} : memref<2304xf16> -> f16
      kernel.yield %12 : f16
    } score {
    ^bb0(%product: f32):
      %13 = kernel.index {at = "d3"} -> i32
      %14 = kernel.index {at = "d1"} -> i32
      %15 = arith.cmpi sgt, %13, %14 : i32
      %16 = arith.constant 0xff800000 : f32
      %17 = kernel.load %7 {at = "2880*d0 + 72*d1 + d3"} : memref<5760xf16> -> f16
      %18 = arith.extf %17 : f16 to f32
      %19 = arith.addf %product, %18 : f32
      %20 = arith.select %15, %16, %19 : f32
      kernel.yield %20 : f32
    } epilogue {
    ^bb0(%total: f32, %maximum: f32, %sum: f32):
      %21 = math.log %sum fastmath<afn> : f32
      %22 = arith.addf %21, %maximum : f32
      %23 = arith.truncf %22 : f32 to f16
      %24 = arith.constant 1.000000e+00 : f32
      %25 = arith.divf %24, %sum : f32
      %26 = arith.mulf %total, %25 : f32
      %27 = arith.truncf %26 : f32 to f16
      kernel.store %23, %8 {at = "40*d0 + d1", guards = ["0 <= d2 < 1"]} : f16, memref<80xf16>
      kernel.store %27, %9 {at = "640*d0 + 16*d1 + d2"} : f16, memref<1280xf16>
      kernel.yield ()
    }
    %28 = host.result %8 : memref<80xf16> -> !migraphx.shaped<2x40xf16, 40x1>
    %29 = host.result %9 : memref<1280xf16> -> !migraphx.shaped<2x40x16xf16, 640x16x1>
    func.return %28, %29 : !migraphx.shaped<2x40xf16, 40x1>, !migraphx.shaped<2x40x16xf16, 640x16x1>
  }
}
