builtin.module {
  func.func @convolution(%0: !migraphx.shaped<2x9x10x32xf16, 2880x320x32x1>, %1: !migraphx.shaped<32x3x3x32xf16, 288x96x32x1>) -> !migraphx.shaped<2x9x10x32xf16, 2880x320x32x1> {
    %2 = host.buffer %0 : !migraphx.shaped<2x9x10x32xf16, 2880x320x32x1> -> memref<5760xf16>
    %3 = host.buffer %1 : !migraphx.shaped<32x3x3x32xf16, 288x96x32x1> -> memref<9216xf16>
    %4 = host.alloc -> memref<5760xf16>
    kernel.contract {accumulator = f32, batch = [], columns = [32], depth = [3, 3, 32], rows = [2, 9, 10]} lhs {
      %5 = kernel.load %2 {at = "2880*d0 + 320*d1 + 320*d4 + 32*d2 + 32*d5 + d6 - 352", guards = ["0 <= d1 + d4 - 1 < 9", "0 <= d2 + d5 - 1 < 10"]} : memref<5760xf16> -> f16
      kernel.yield %5 : f16
    } rhs {
      %6 = kernel.load %3 {at = "288*d3 + 96*d4 + 32*d5 + d6"} : memref<9216xf16> -> f16
      kernel.yield %6 : f16
    } epilogue {
    ^bb0(%total: f32):
      %7 = arith.truncf %total : f32 to f16
      kernel.store %7, %4 {at = "2880*d0 + 320*d1 + 32*d2 + d3"} : f16, memref<5760xf16>
      kernel.yield ()
    }
    %8 = host.result %4 : memref<5760xf16> -> !migraphx.shaped<2x9x10x32xf16, 2880x320x32x1>
    func.return %8 : !migraphx.shaped<2x9x10x32xf16, 2880x320x32x1>
  }
}
