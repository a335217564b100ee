builtin.module {
  func.func @test(%0: !migraphx.shaped<2x70000xf16, 70000x1>) -> !migraphx.shaped<2x70000xf16, 70000x1> attributes {original_func = @test_reference, arch = "cpu"} {
    %1 = host.buffer %0 : !migraphx.shaped<2x70000xf16, 70000x1> -> memref<140000xf16>
    %2 = host.alloc -> memref<2xf16>
    kernel.map_reduce {columns = [], reduced = [70000], rows = [2]} body {
      %3 = kernel.load %1 {at = "70000*d0 + r0"} : memref<140000xf16> -> f16
      %4 = arith.extf %3 : f16 to f32
      %5 = kernel.reduce %4 {combiner = "arith.addf", over = ["r0"]} : f32 -> f32
      %6 = arith.constant 7.000000e+04 : f32
      %7 = arith.divf %5, %6 : f32
      %8 = arith.truncf %7 : f32 to f16
      kernel.store %8, %2 {at = "d0"} : f16, memref<2xf16>
      kernel.yield ()
    }
    %9 = host.alloc -> memref<2xf16>
    kernel.map_reduce {columns = [], reduced = [70000], rows = [2]} body {
      %10 = kernel.load %1 {at = "70000*d0 + r0"} : memref<140000xf16> -> f16
      %11 = arith.extf %10 : f16 to f32
      %12 = kernel.load %2 {at = "d0"} : memref<2xf16> -> f16
      %13 = arith.extf %12 : f16 to f32
      %14 = arith.subf %11, %13 : f32
      %15 = arith.mulf %14, %14 : f32
      %16 = kernel.reduce %15 {combiner = "arith.addf", over = ["r0"]} : f32 -> f32
      %17 = arith.constant 7.000000e+04 : f32
      %18 = arith.divf %16, %17 : f32
      %19 = arith.truncf %18 : f32 to f16
      kernel.store %19, %9 {at = "d0"} : f16, memref<2xf16>
      kernel.yield ()
    }
    %20 = host.alloc -> memref<140000xf16>
    kernel.map_reduce {columns = [], rows = [2, 70000]} body {
      %21 = kernel.load %1 {at = "70000*d0 + d1"} : memref<140000xf16> -> f16
      %22 = arith.extf %21 : f16 to f32
      %23 = kernel.load %2 {at = "d0"} : memref<2xf16> -> f16
      %24 = arith.extf %23 : f16 to f32
      %25 = arith.subf %22, %24 : f32
      %26 = kernel.load %9 {at = "d0"} : memref<2xf16> -> f16
      %27 = arith.extf %26 : f16 to f32
      %28 = arith.constant 1.00135803e-05 : f32
      %29 = arith.addf %27, %28 : f32
      %30 = math.rsqrt %29 fastmath<afn> : f32
      %31 = arith.mulf %25, %30 : f32
      %32 = arith.truncf %31 : f32 to f16
      kernel.store %32, %20 {at = "70000*d0 + d1"} : f16, memref<140000xf16>
      kernel.yield ()
    }
    %33 = host.result %20 : memref<140000xf16> -> !migraphx.shaped<2x70000xf16, 70000x1>
    func.return %33 : !migraphx.shaped<2x70000xf16, 70000x1>
  }
  func.func @test_reference(%0: !migraphx.shaped<2x70000xf16, 70000x1>) -> !migraphx.shaped<2x70000xf16, 70000x1> attributes {mixr.reference} {
    %1 = migraphx.reduce_mean %0 {axes = [1]} : <2x70000xf16, 70000x1> -> <2x1xf16, 1x1>
    %2 = migraphx.sub %0, %1 : <2x70000xf16, 70000x1>, <2x1xf16, 1x1> -> <2x70000xf16, 70000x1>
    %3 = migraphx.mul %2, %2 : <2x70000xf16, 70000x1>, <2x70000xf16, 70000x1> -> <2x70000xf16, 70000x1>
    %4 = migraphx.reduce_mean %3 {axes = [1]} : <2x70000xf16, 70000x1> -> <2x1xf16, 1x1>
    %5 = migraphx.literal(dense<1.001360e-05> : tensor<1xf16>) : <1xf16, 1>
    %6 = migraphx.multibroadcast %5 {out_lens = [2, 1]} : <1xf16, 1> -> <2x1xf16, 0x0>
    %7 = migraphx.add %4, %6 : <2x1xf16, 1x1>, <2x1xf16, 0x0> -> <2x1xf16, 1x1>
    %8 = migraphx.rsqrt %7 : <2x1xf16, 1x1> -> <2x1xf16, 1x1>
    %9 = migraphx.mul %2, %8 : <2x70000xf16, 70000x1>, <2x1xf16, 1x1> -> <2x70000xf16, 70000x1>
    func.return %9 : !migraphx.shaped<2x70000xf16, 70000x1>
  }
}
