builtin.module {
  func.func @deep_gemm(%0: !migraphx.shaped<1088x64xf16, 64x1>, %1: !migraphx.shaped<1088x64xf16, 64x1>) -> !migraphx.shaped<64x64xf16, 64x1> {
    %2 = host.buffer %0 : !migraphx.shaped<1088x64xf16, 64x1> -> memref<69632xf16>
    %3 = host.buffer %1 : !migraphx.shaped<1088x64xf16, 64x1> -> memref<69632xf16>
    %4 = host.alloc -> memref<4096xf16>
    kernel.contract {accumulator = f32, batch = [], columns = [64], depth = [1088], rows = [64]} lhs {
      %5 = kernel.load %2 {at = "64*d2 + d0"} : memref<69632xf16> -> f16
      kernel.yield %5 : f16
    } rhs {
      %6 = kernel.load %3 {at = "64*d2 + d1"} : memref<69632xf16> -> f16
      kernel.yield %6 : f16
    } epilogue {
    ^bb0(%total: f32):
      %7 = arith.truncf %total : f32 to f16
      kernel.store %7, %4 {at = "64*d0 + d1"} : f16, memref<4096xf16>
      kernel.yield ()
    }
    %8 = host.result %4 : memref<4096xf16> -> !migraphx.shaped<64x64xf16, 64x1>
    func.return %8 : !migraphx.shaped<64x64xf16, 64x1>
  }
}
