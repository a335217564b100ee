builtin.module {
  func.func @weights(%0: !migraphx.shaped<1x16x12x12xf32, 2304x144x12x1>, %1: !migraphx.shaped<16x16x3x3xf32, 144x9x3x1>) -> !migraphx.shaped<1x16x12x12xf32, 2304x144x12x1> attributes {mixr.inputs = ["image"]} {
    %2 = host.buffer %0 : !migraphx.shaped<1x16x12x12xf32, 2304x144x12x1> -> memref<2304xf32>
    %3 = host.buffer %1 {constant} : !migraphx.shaped<16x16x3x3xf32, 144x9x3x1> -> memref<2304xf32>
    %4 = host.alloc -> memref<2304xf32>
    kernel.contract {accumulator = f32, batch = [], columns = [16], depth = [16, 3, 3], rows = [12, 12]} lhs {
      %5 = kernel.load %2 {at = "144*d3 + 12*d0 + 12*d4 + d1 + d5 - 13", guards = ["0 <= d0 + d4 - 1 < 12", "0 <= d1 + d5 - 1 < 12"]} : memref<2304xf32> -> f32
      kernel.yield %5 : f32
    } rhs {
      %6 = kernel.load %3 {at = "144*d2 + 9*d3 + 3*d4 + d5"} : memref<2304xf32> -> f32
      kernel.yield %6 : f32
    } epilogue {
    ^bb0(%total: f32):
      kernel.store %total, %4 {at = "144*d2 + 12*d0 + d1"} : f32, memref<2304xf32>
      kernel.yield ()
    }
    %7 = host.result %4 : memref<2304xf32> -> !migraphx.shaped<1x16x12x12xf32, 2304x144x12x1>
    func.return %7 : !migraphx.shaped<1x16x12x12xf32, 2304x144x12x1>
  }
}
