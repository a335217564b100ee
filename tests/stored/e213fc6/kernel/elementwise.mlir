builtin.module {
  func.func @elementwise(%0: !migraphx.shaped<24xf32, 1>, %1: !migraphx.shaped<24xbf16, 1>) -> (!migraphx.shaped<24xf32, 1>, !migraphx.shaped<24xi8, 1>, !migraphx.shaped<24xf8E4M3FN, 1>) {
    %2 = host.buffer %0 : !migraphx.shaped<24xf32, 1> -> memref<24xf32>
    %3 = host.buffer %1 : !migraphx.shaped<24xbf16, 1> -> memref<24xbf16>
    %4 = host.alloc -> memref<24xf32>
    %5 = host.alloc -> memref<24xi8>
    %6 = host.alloc -> memref<24xf8E4M3FN>
    kernel.map_reduce {columns = [], rows = [24]} body {
      %7 = kernel.load %2 {at = "d0"} : memref<24xf32> -> f32
      %8 = math.tanh %7 : f32
      %9 = math.erf %7 : f32
      %10 = arith.mulf %8, %9 : f32
      %11 = arith.constant 0.000000e+00 : f32
      %12 = arith.cmpf ogt, %7, %11 : f32
      %13 = arith.constant 1.000000e+00 : f32
      %14 = math.absf %7 : f32
      %15 = arith.negf %14 : f32
      %16 = math.exp %15 : f32
      %17 = arith.addf %13, %16 : f32
      %18 = arith.divf %16, %17 : f32
      %19 = arith.subf %13, %18 : f32
      %20 = arith.select %12, %19, %18 : f32
      %21 = kernel.load %3 {at = "d0"} : memref<24xbf16> -> bf16
      %22 = arith.extf %21 : bf16 to f32
      %23 = math.exp %22 : f32
      %24 = arith.divf %20, %23 : f32
      %25 = arith.addf %10, %24 : f32
      %26 = math.sin %7 : f32
      %27 = math.absf %26 : f32
      %28 = math.sqrt %27 : f32
      %29 = arith.addf %25, %28 : f32
      %30 = math.floor %7 : f32
      %31 = arith.fptosi %30 : f32 to i8
      %32 = arith.truncf %7 : f32 to f8E4M3FN
      kernel.store %29, %4 {at = "d0"} : f32, memref<24xf32>
      kernel.store %31, %5 {at = "d0"} : i8, memref<24xi8>
      kernel.store %32, %6 {at = "d0"} : f8E4M3FN, memref<24xf8E4M3FN>
      kernel.yield ()
    }
    %33 = host.result %4 : memref<24xf32> -> !migraphx.shaped<24xf32, 1>
    %34 = host.result %5 : memref<24xi8> -> !migraphx.shaped<24xi8, 1>
    %35 = host.result %6 : memref<24xf8E4M3FN> -> !migraphx.shaped<24xf8E4M3FN, 1>
    func.return %33, %34, %35 : !migraphx.shaped<24xf32, 1>, !migraphx.shaped<24xi8, 1>, !migraphx.shaped<24xf8E4M3FN, 1>
  }
}
