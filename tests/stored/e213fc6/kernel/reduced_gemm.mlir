builtin.module {
  func.func @reduced_gemm(%0: !migraphx.shaped<70x24xf16, 24x1>, %1: !migraphx.shaped<24x48xf16, 48x1>) -> !migraphx.shaped<70x1xf16, 1x1> {
    %2 = host.buffer %0 : !migraphx.shaped<70x24xf16, 24x1> -> memref<1680xf16>
    %3 = host.buffer %1 : !migraphx.shaped<24x48xf16, 48x1> -> memref<1152xf16>
    %4 = host.alloc -> memref<210xf32>
    kernel.contract {accumulator = f32, batch = [], columns = [3, 16], depth = [24], rows = [70]} lhs {
      %5 = kernel.load %2 {at = "24*d0 + d3"} : memref<1680xf16> -> f16
      kernel.yield %5 : f16
    } rhs {
      %6 = kernel.load %3 {at = "48*d3 + 16*d1 + d2"} : memref<1152xf16> -> f16
      kernel.yield %6 : f16
    } epilogue {
    ^bb0(%total: f32):
      %7 = math.absf %total : f32
      kernel.store %7, %4 {at = "3*d0 + d1", combiner = "arith.addf"} : f32, memref<210xf32>
      kernel.yield ()
    }
    %8 = host.alloc -> memref<70xf16>
    kernel.map_reduce {columns = [], reduced = [3], rows = [70]} body {
      %9 = kernel.load %4 {at = "3*d0 + r0"} : memref<210xf32> -> f32
      %10 = kernel.reduce %9 {combiner = "arith.addf", over = ["r0"]} : f32 -> f32
      %11 = arith.truncf %10 : f32 to f16
      kernel.store %11, %8 {at = "d0"} : f16, memref<70xf16>
      kernel.yield ()
    }
    %12 = host.result %8 : memref<70xf16> -> !migraphx.shaped<70x1xf16, 1x1>
    func.return %12 : !migraphx.shaped<70x1xf16, 1x1>
  }
}
