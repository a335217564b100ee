builtin.module {
  func.func @cropped_resize(%0: !migraphx.shaped<2x9x8xf32, 72x8x1>) -> !migraphx.shaped<2x7x11xf32, 77x11x1> {
    %1 = host.buffer %0 : !migraphx.shaped<2x9x8xf32, 72x8x1> -> memref<144xf32>
    %2 = host.alloc -> memref<154xf32>
    %3 = host.constant {value = dense<[0, 0, 1, 3, 4, 6, 7]> : tensor<7xi32>} -> memref<7xi32>
    %4 = host.constant {value = dense<[1, 2, 2, 3, 4, 5, 6, 7, 7, 7, 7]> : tensor<11xi32>} -> memref<11xi32>
    kernel.resample %3, %4 {kept = [2], outputs = [7, 11], sources = [9, 8], taps = [1, 1]} source {
      %5 = kernel.load %1 {at = "72*d0 + 8*d3 + d4"} : memref<144xf32> -> f32
      kernel.yield %5 : f32
    } epilogue {
    ^bb0(%total: f32):
      %6 = kernel.within {guards = ["0 <= d1 - 2 < 5", "0 <= d2 < 8"]} -> i1
      %7 = arith.constant 3.000000e+00 : f64
      %8 = arith.truncf %7 : f64 to f32
      %9 = arith.select %6, %total, %8 : f32
      kernel.store %9, %2 {at = "77*d0 + 11*d1 + d2"} : f32, memref<154xf32>
      kernel.yield ()
    } : memref<7xi32>, memref<11xi32>
    %10 = host.result %2 : memref<154xf32> -> !migraphx.shaped<2x7x11xf32, 77x11x1>
    func.return %10 : !migraphx.shaped<2x7x11xf32, 77x11x1>
  }
}
