builtin.module {
  func.func @int8_gemm(%0: !migraphx.shaped<24x64xi8, 64x1>, %1: !migraphx.shaped<64x32xi8, 32x1>) -> !migraphx.shaped<24x32xi32, 32x1> {
    %2 = host.buffer %0 : !migraphx.shaped<24x64xi8, 64x1> -> memref<1536xi8>
    %3 = host.buffer %1 : !migraphx.shaped<64x32xi8, 32x1> -> memref<2048xi8>
    %4 = host.alloc -> memref<768xi32>
    kernel.contract {accumulator = i32, batch = [], columns = [32], depth = [64], rows = [24]} lhs {
      %5 = kernel.load %2 {at = "64*d0 + d2"} : memref<1536xi8> -> i8
      kernel.yield %5 : i8
    } rhs {
      %6 = kernel.load %3 {at = "32*d2 + d1"} : memref<2048xi8> -> i8
      kernel.yield %6 : i8
    } epilogue {
    ^bb0(%total: i32):
      kernel.store %total, %4 {at = "32*d0 + d1"} : i32, memref<768xi32>
      kernel.yield ()
    }
    %7 = host.result %4 : memref<768xi32> -> !migraphx.shaped<24x32xi32, 32x1>
    func.return %7 : !migraphx.shaped<24x32xi32, 32x1>
  }
}
