builtin.module {
  func.func @tf32_gemm(%0: !migraphx.shaped<40x40xf32, 40x1>, %1: !migraphx.shaped<40x40xf32, 40x1>) -> !migraphx.shaped<40x40xf32, 40x1> {
    %2 = host.buffer %0 : !migraphx.shaped<40x40xf32, 40x1> -> memref<1600xf32>
    %3 = host.buffer %1 : !migraphx.shaped<40x40xf32, 40x1> -> memref<1600xf32>
    %4 = host.alloc -> memref<1600xf32>
    kernel.contract {accumulator = f32, batch = [], columns = [40], depth = [40], rows = [40], tf32} lhs {
      %5 = kernel.load %2 {at = "40*d0 + d2"} : memref<1600xf32> -> f32
      %6 = arith.cmpf oeq, %5, %5 : f32
      %7 = arith.bitcast %5 : f32 to i32
      %8 = arith.constant 4096 : i32
      %9 = arith.addi %7, %8 : i32
      %10 = arith.constant -8192 : i32
      %11 = arith.andi %9, %10 : i32
      %12 = arith.bitcast %11 : i32 to f32
      %13 = arith.select %6, %12, %5 : f32
      kernel.yield %13 : f32
    } rhs {
      %14 = kernel.load %3 {at = "40*d2 + d1"} : memref<1600xf32> -> f32
      %15 = arith.cmpf oeq, %14, %14 : f32
      %16 = arith.bitcast %14 : f32 to i32
      %17 = arith.constant 4096 : i32
      %18 = arith.addi %16, %17 : i32
      %19 = arith.constant -8192 : i32
      %20 = arith.andi %18, %19 : i32
      %21 = arith.bitcast %20 : i32 to f32
      %22 = arith.select %15, %21, %14 : f32
      kernel.yield %22 : f32
    } epilogue {
    ^bb0(%total: f32):
      kernel.store %total, %4 {at = "40*d0 + d1"} : f32, memref<1600xf32>
      kernel.yield ()
    }
    %23 = host.result %4 : memref<1600xf32> -> !migraphx.shaped<40x40xf32, 40x1>
    func.return %23 : !migraphx.shaped<40x40xf32, 40x1>
  }
}
