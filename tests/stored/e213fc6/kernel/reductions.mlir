builtin.module {
  func.func @reductions(%0: !migraphx.shaped<6x20xf32, 20x1>, %1: !migraphx.shaped<6x20xi32, 20x1>) -> (!migraphx.shaped<6x1xf32, 1x1>, !migraphx.shaped<6x1xf32, 1x1>, !migraphx.shaped<6x1xf32, 1x1>, !migraphx.shaped<6x1xf32, 1x1>, !migraphx.shaped<1x20xi32, 20x1>, !migraphx.shaped<1x20xi32, 20x1>, !migraphx.shaped<1x20xi32, 20x1>) {
    %2 = host.buffer %0 : !migraphx.shaped<6x20xf32, 20x1> -> memref<120xf32>
    %3 = host.alloc -> memref<6xf32>
    %4 = host.alloc -> memref<6xf32>
    %5 = host.alloc -> memref<6xf32>
    %6 = host.alloc -> memref<6xf32>
    kernel.map_reduce {columns = [], reduced = [20, 20, 20, 20], rows = [6]} body {
      %7 = kernel.load %2 {at = "20*d0 + r0"} : memref<120xf32> -> f32
      %8 = kernel.reduce %7 {combiner = "arith.addf", over = ["r0"]} : f32 -> f32
      %9 = arith.constant 2.000000e+01 : f32
      %10 = arith.divf %8, %9 : f32
      %11 = kernel.load %2 {at = "20*d0 + r1"} : memref<120xf32> -> f32
      %12 = kernel.reduce %11 {combiner = "arith.minimumf", over = ["r1"]} : f32 -> f32
      %13 = kernel.load %2 {at = "20*d0 + r2"} : memref<120xf32> -> f32
      %14 = kernel.reduce %13 {combiner = "arith.maximumf", over = ["r2"]} : f32 -> f32
      %15 = kernel.load %2 {at = "20*d0 + r3"} : memref<120xf32> -> f32
      %16 = kernel.reduce %15 {combiner = "arith.mulf", over = ["r3"]} : f32 -> f32
      kernel.store %10, %3 {at = "d0"} : f32, memref<6xf32>
      kernel.store %12, %4 {at = "d0"} : f32, memref<6xf32>
      kernel.store %14, %5 {at = "d0"} : f32, memref<6xf32>
      kernel.store %16, %6 {at = "d0"} : f32, memref<6xf32>
      kernel.yield ()
    }
    %17 = host.buffer %1 : !migraphx.shaped<6x20xi32, 20x1> -> memref<120xi32>
    %18 = host.alloc -> memref<20xi32>
    %19 = host.alloc -> memref<20xi32>
    %20 = host.alloc -> memref<20xi32>
    kernel.map_reduce {columns = [], reduced = [6, 6, 6], rows = [20]} body {
      %21 = kernel.load %17 {at = "20*r0 + d0"} : memref<120xi32> -> i32
      %22 = kernel.reduce %21 {combiner = "arith.addi", over = ["r0"]} : i32 -> i32
      %23 = kernel.load %17 {at = "20*r1 + d0"} : memref<120xi32> -> i32
      %24 = kernel.reduce %23 {combiner = "arith.minsi", over = ["r1"]} : i32 -> i32
      %25 = kernel.load %17 {at = "20*r2 + d0"} : memref<120xi32> -> i32
      %26 = kernel.reduce %25 {combiner = "arith.maxsi", over = ["r2"]} : i32 -> i32
      kernel.store %22, %18 {at = "d0"} : i32, memref<20xi32>
      kernel.store %24, %19 {at = "d0"} : i32, memref<20xi32>
      kernel.store %26, %20 {at = "d0"} : i32, memref<20xi32>
      kernel.yield ()
    }
    %27 = host.result %3 : memref<6xf32> -> !migraphx.shaped<6x1xf32, 1x1>
    %28 = host.result %4 : memref<6xf32> -> !migraphx.shaped<6x1xf32, 1x1>
    %29 = host.result %5 : memref<6xf32> -> !migraphx.shaped<6x1xf32, 1x1>
    %30 = host.result %6 : memref<6xf32> -> !migraphx.shaped<6x1xf32, 1x1>
    %31 = host.result %18 : memref<20xi32> -> !migraphx.shaped<1x20xi32, 20x1>
    %32 = host.result %19 : memref<20xi32> -> !migraphx.shaped<1x20xi32, 20x1>
    %33 = host.result %20 : memref<20xi32> -> !migraphx.shaped<1x20xi32, 20x1>
    func.return %27, %28, %29, %30, %31, %32, %33 : !migraphx.shaped<6x1xf32, 1x1>, !migraphx.shaped<6x1xf32, 1x1>, !migraphx.shaped<6x1xf32, 1x1>, !migraphx.shaped<6x1xf32, 1x1>, !migraphx.shaped<1x20xi32, 20x1>, !migraphx.shaped<1x20xi32, 20x1>, !migraphx.shaped<1x20xi32, 20x1>
  }
}
