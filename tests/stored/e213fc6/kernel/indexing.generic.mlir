"builtin.module"() ({
  "func.func"() <{sym_name = "indexing", function_type = (!migraphx.shaped<9x6xf32, 6x1>, !migraphx.shaped<5xi32, 1>, !migraphx.shaped<2x16xf32, 16x1>) -> !migraphx.shaped<5x16xf32, 16x1>}> ({
  ^bb0(%0: !migraphx.shaped<9x6xf32, 6x1>, %1: !migraphx.shaped<5xi32, 1>, %2: !migraphx.shaped<2x16xf32, 16x1>):
    %3 = "host.buffer"(%2) : (!migraphx.shaped<2x16xf32, 16x1>) -> memref<32xf32>
    %4 = "host.buffer"(%1) : (!migraphx.shaped<5xi32, 1>) -> memref<5xi32>
    %5 = "host.buffer"(%0) : (!migraphx.shaped<9x6xf32, 6x1>) -> memref<54xf32>
    %6 = "host.constant"() <{value = dense<[0.000000e+00, 2.500000e-01, 5.000000e-01, 7.500000e-01, 1.000000e+00, 1.250000e+00, 1.500000e+00, 0.000000e+00, 2.500000e-01, 5.000000e-01, 7.500000e-01, 1.000000e+00, 1.250000e+00, 1.500000e+00, 0.000000e+00, 2.500000e-01, 5.000000e-01, 7.500000e-01, 1.000000e+00, 1.250000e+00, 1.500000e+00, 0.000000e+00, 2.500000e-01, 5.000000e-01, 7.500000e-01, 1.000000e+00, 1.250000e+00, 1.500000e+00, 0.000000e+00, 2.500000e-01, 5.000000e-01, 7.500000e-01, 1.000000e+00, 1.250000e+00, 1.500000e+00, 0.000000e+00, 2.500000e-01, 5.000000e-01, 7.500000e-01, 1.000000e+00, 1.250000e+00, 1.500000e+00, 0.000000e+00, 2.500000e-01, 5.000000e-01, 7.500000e-01, 1.000000e+00, 1.250000e+00]> : tensor<48xf32>}> : () -> memref<48xf32>
    %7 = "host.alloc"() : () -> memref<80xf32>
    "kernel.map_reduce"() <{rows = [5 : i64, 16 : i64], columns = [], reduced = [9 : i64]}> ({
      %8 = "kernel.within"() <{guards = ["0 <= d0 - 3 < 2"]}> : () -> i1
      %9 = "kernel.load"(%3) <{at = "16*d0 + d1 - 48", guards = ["0 <= d0 - 3 < 2"]}> : (memref<32xf32>) -> f32
      %10 = "kernel.within"() <{guards = ["0 <= ((16*d0 + d1) % 6) - 1 < 5", "0 <= ((16*d0 + d1) // 6) < 6"]}> : () -> i1
      %11 = "kernel.load"(%4) <{at = "((16*d0 + d1) % 6) - 1", guards = ["0 <= ((16*d0 + d1) % 6) - 1 < 5", "0 <= ((16*d0 + d1) // 6) < 6", "0 <= d0 < 3"]}> : (memref<5xi32>) -> i32
      %12 = "arith.extsi"(%11) : (i32) -> i64
      %13 = "arith.constant"() <{value = 0 : i64}> : () -> i64
      %14 = "arith.cmpi"(%12, %13) <{predicate = 2 : i64}> : (i64, i64) -> i1
      %15 = "arith.constant"() <{value = 9 : i64}> : () -> i64
      %16 = "arith.addi"(%12, %15) <{overflowFlags = #arith.overflow<none>}> : (i64, i64) -> i64
      %17 = "arith.select"(%14, %16, %12) : (i1, i64, i64) -> i64
      %18 = "arith.maxsi"(%17, %13) : (i64, i64) -> i64
      %19 = "arith.constant"() <{value = 8 : i64}> : () -> i64
      %20 = "arith.minui"(%18, %19) : (i64, i64) -> i64
      %21 = "arith.trunci"(%20) : (i64) -> i32
      %22 = "kernel.load"(%5) <{at = "6*r0 + ((16*d0 + d1) // 6)", guards = ["0 <= ((16*d0 + d1) % 6) - 1 < 5", "0 <= ((16*d0 + d1) // 6) < 6", "0 <= d0 < 3"]}> : (memref<54xf32>) -> f32
      %23 = "kernel.at"(%21, %22) <{axis = "r0"}> : (i32, f32) -> f32
      %24 = "arith.constant"() <{value = 2.500000e+00 : f32}> : () -> f32
      %25 = "arith.select"(%10, %23, %24) : (i1, f32, f32) -> f32
      %26 = "kernel.load"(%6) <{at = "8*((16*d0 + d1) % 6) + ((16*d0 + d1) // 6)", guards = ["0 <= d0 < 3"]}> : (memref<48xf32>) -> f32
      %27 = "arith.mulf"(%25, %26) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
      %28 = "arith.select"(%8, %9, %27) : (i1, f32, f32) -> f32
      "kernel.store"(%28, %7) <{at = "16*d0 + d1"}> : (f32, memref<80xf32>) -> ()
      "kernel.yield"() : () -> ()
    }) : () -> ()
    %29 = "host.result"(%7) : (memref<80xf32>) -> !migraphx.shaped<5x16xf32, 16x1>
    "func.return"(%29) : (!migraphx.shaped<5x16xf32, 16x1>) -> ()
  }) {original_func = @indexing_reference} : () -> ()
  "func.func"() <{sym_name = "indexing_reference", function_type = (!migraphx.shaped<9x6xf32, 6x1>, !migraphx.shaped<5xi32, 1>, !migraphx.shaped<2x16xf32, 16x1>) -> !migraphx.shaped<5x16xf32, 16x1>}> ({
  ^bb0(%0: !migraphx.shaped<9x6xf32, 6x1>, %1: !migraphx.shaped<5xi32, 1>, %2: !migraphx.shaped<2x16xf32, 16x1>):
    %3 = "migraphx.gather"(%0, %1) <{axis = 0 : i64}> : (!migraphx.shaped<9x6xf32, 6x1>, !migraphx.shaped<5xi32, 1>) -> !migraphx.shaped<5x6xf32, 6x1>
    %4 = "migraphx.literal"() <{value = dense<2.500000e+00> : tensor<1xf32>}> : () -> !migraphx.shaped<1xf32, 1>
    %5 = "migraphx.pad"(%3, %4) <{pads = [1 : i64, 0 : i64, 0 : i64, 2 : i64]}> : (!migraphx.shaped<5x6xf32, 6x1>, !migraphx.shaped<1xf32, 1>) -> !migraphx.shaped<6x8xf32, 8x1>
    %6 = "migraphx.literal"() <{value = dense<[[0.000000e+00, 2.500000e-01, 5.000000e-01, 7.500000e-01, 1.000000e+00, 1.250000e+00, 1.500000e+00, 0.000000e+00], [2.500000e-01, 5.000000e-01, 7.500000e-01, 1.000000e+00, 1.250000e+00, 1.500000e+00, 0.000000e+00, 2.500000e-01], [5.000000e-01, 7.500000e-01, 1.000000e+00, 1.250000e+00, 1.500000e+00, 0.000000e+00, 2.500000e-01, 5.000000e-01], [7.500000e-01, 1.000000e+00, 1.250000e+00, 1.500000e+00, 0.000000e+00, 2.500000e-01, 5.000000e-01, 7.500000e-01], [1.000000e+00, 1.250000e+00, 1.500000e+00, 0.000000e+00, 2.500000e-01, 5.000000e-01, 7.500000e-01, 1.000000e+00], [1.250000e+00, 1.500000e+00, 0.000000e+00, 2.500000e-01, 5.000000e-01, 7.500000e-01, 1.000000e+00, 1.250000e+00]]> : tensor<6x8xf32>}> : () -> !migraphx.shaped<6x8xf32, 8x1>
    %7 = "migraphx.mul"(%5, %6) : (!migraphx.shaped<6x8xf32, 8x1>, !migraphx.shaped<6x8xf32, 8x1>) -> !migraphx.shaped<6x8xf32, 8x1>
    %8 = "migraphx.transpose"(%7) <{permutation = [1 : i64, 0 : i64]}> : (!migraphx.shaped<6x8xf32, 8x1>) -> !migraphx.shaped<8x6xf32, 1x8>
    %9 = "migraphx.reshape"(%8) <{dims = [3 : i64, 16 : i64]}> : (!migraphx.shaped<8x6xf32, 1x8>) -> !migraphx.shaped<3x16xf32, 16x1>
    %10 = "migraphx.concat"(%9, %2) <{axis = 0 : i64}> : (!migraphx.shaped<3x16xf32, 16x1>, !migraphx.shaped<2x16xf32, 16x1>) -> !migraphx.shaped<5x16xf32, 16x1>
    "func.return"(%10) : (!migraphx.shaped<5x16xf32, 16x1>) -> ()
  }) {mixr.reference} : () -> ()
}) : () -> ()
