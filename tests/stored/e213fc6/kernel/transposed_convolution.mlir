builtin.module {
  func.func @transposed_convolution(%0: !migraphx.shaped<1x8x5x5xf32, 200x25x5x1>, %1: !migraphx.shaped<8x8x3x3xf32, 72x9x3x1>) -> !migraphx.shaped<1x8x9x9xf32, 648x81x9x1> {
    %2 = host.buffer %0 : !migraphx.shaped<1x8x5x5xf32, 200x25x5x1> -> memref<200xf32>
    %3 = host.buffer %1 : !migraphx.shaped<8x8x3x3xf32, 72x9x3x1> -> memref<576xf32>
    %4 = host.alloc -> memref<648xf32>
    kernel.contract {accumulator = f32, batch = [], columns = [8], depth = [3, 3, 8], rows = [9, 9]} lhs {
      %5 = kernel.load %2 {at = "25*d5 + 5*((d0 - 1*d3 + 1) // 2) + ((d1 - 1*d4 + 1) // 2)", guards = ["0 <= ((d0 - 1*d3 + 1) % 2) < 1", "0 <= ((d0 - 1*d3 + 1) // 2) < 5", "0 <= ((d1 - 1*d4 + 1) % 2) < 1", "0 <= ((d1 - 1*d4 + 1) // 2) < 5"]} : memref<200xf32> -> f32
      kernel.yield %5 : f32
    } rhs {
      %6 = kernel.load %3 {at = "72*d5 + 9*d2 + 3*d3 + d4"} : memref<576xf32> -> f32
      kernel.yield %6 : f32
    } epilogue {
    ^bb0(%total: f32):
      kernel.store %total, %4 {at = "81*d2 + 9*d0 + d1"} : f32, memref<648xf32>
      kernel.yield ()
    }
    %7 = host.result %4 : memref<648xf32> -> !migraphx.shaped<1x8x9x9xf32, 648x81x9x1>
    func.return %7 : !migraphx.shaped<1x8x9x9xf32, 648x81x9x1>
  }
}
