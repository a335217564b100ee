"builtin.module"() ({
  "func.func"() <{sym_name = "rock_attention", function_type = (!migraphx.shaped<2x40x16xf16, 640x16x1>, !migraphx.shaped<2x16x72xf16, 1152x72x1>, !migraphx.shaped<2x72x16xf16, 1152x16x1>, !migraphx.shaped<2x40x72xf16, 2880x72x1>) -> (!migraphx.shaped<2x40xf16, 40x1>, !migraphx.shaped<2x40x16xf16, 640x16x1>)}> ({
  ^bb0(%0: !migraphx.shaped<2x40x16xf16, 640x16x1>, %1: !migraphx.shaped<2x16x72xf16, 1152x72x1>, %2: !migraphx.shaped<2x72x16xf16, 1152x16x1>, %3: !migraphx.shaped<2x40x72xf16, 2880x72x1>):
    %4 = "host.buffer"(%0) : (!migraphx.shaped<2x40x16xf16, 640x16x1>) -> memref<1280xf16>
    %5 = "host.buffer"(%1) : (!migraphx.shaped<2x16x72xf16, 1152x72x1>) -> memref<2304xf16>
    %6 = "host.buffer"(%2) : (!migraphx.shaped<2x72x16xf16, 1152x16x1>) -> memref<2304xf16>
    %7 = "host.buffer"(%3) : (!migraphx.shaped<2x40x72xf16, 2880x72x1>) -> memref<5760xf16>
    %8 = "host.alloc"() : () -> memref<80xf16>
    %9 = "host.alloc"() : () -> memref<1280xf16>
    "kernel.attention"() <{batch = [2 : i64], rows = [40 : i64], columns = [16 : i64], keys = [72 : i64], depth = [16 : i64], accumulator = f32, product_type = f32, softmax}> ({
      %10 = "kernel.load"(%4) <{at = "640*d0 + 16*d1 + d4"}> : (memref<1280xf16>) -> f16
      "kernel.yield"(%10) : (f16) -> ()
    }, {
      %11 = "kernel.load"(%5) <{at = "1152*d0 + 72*d4 + d3"}> : (memref<2304xf16>) -> f16
      "kernel.yield"(%11) : (f16) -> ()
    }, {
      %12 = "kernel.load"(%6) <{at = "1152*d0 + 16*d3 + d2"}> : (memref<2304xf16>) -> f16
      "kernel.yield"(%12) : (f16) -> ()
    }, {
    ^bb0(%product: f32):
      %13 = "kernel.index"() <{at = "d3"}> : () -> i32
      %14 = "kernel.index"() <{at = "d1"}> : () -> i32
      %15 = "arith.cmpi"(%13, %14) <{predicate = 4 : i64}> : (i32, i32) -> i1
      %16 = "arith.constant"() <{value = 0xff800000 : f32}> : () -> f32
      %17 = "kernel.load"(%7) <{at = "2880*d0 + 72*d1 + d3"}> : (memref<5760xf16>) -> f16
      %18 = "arith.extf"(%17) : (f16) -> f32
      %19 = "arith.addf"(%product, %18) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
      %20 = "arith.select"(%15, %16, %19) : (i1, f32, f32) -> f32
      "kernel.yield"(%20) : (f32) -> ()
    }, {
    ^bb0(%total: f32, %maximum: f32, %sum: f32):
      %21 = "math.log"(%sum) <{fastmath = #arith.fastmath<afn>}> : (f32) -> f32
      %22 = "arith.addf"(%21, %maximum) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
      %23 = "arith.truncf"(%22) : (f32) -> f16
      %24 = "arith.constant"() <{value = 1.000000e+00 : f32}> : () -> f32
      %25 = "arith.divf"(%24, %sum) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
      %26 = "arith.mulf"(%total, %25) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
      %27 = "arith.truncf"(%26) : (f32) -> f16
      "kernel.store"(%23, %8) <{at = "40*d0 + d1", guards = ["0 <= d2 < 1"]}> : (f16, memref<80xf16>) -> ()
      "kernel.store"(%27, %9) <{at = "640*d0 + 16*d1 + d2"}> : (f16, memref<1280xf16>) -> ()
      "kernel.yield"() : () -> ()
    }) : () -> ()
    %28 = "host.result"(%8) : (memref<80xf16>) -> !migraphx.shaped<2x40xf16, 40x1>
    %29 = "host.result"(%9) : (memref<1280xf16>) -> !migraphx.shaped<2x40x16xf16, 640x16x1>
    "func.return"(%28, %29) : (!migraphx.shaped<2x40xf16, 40x1>, !migraphx.shaped<2x40x16xf16, 640x16x1>) -> ()
  }) {kernel, original_func = @rock_attention_reference} : () -> ()
  "func.func"() <{sym_name = "rock_attention_reference", function_type = (!migraphx.shaped<2x40x16xf16, 640x16x1>, !migraphx.shaped<2x16x72xf16, 1152x72x1>, !migraphx.shaped<2x72x16xf16, 1152x16x1>, !migraphx.shaped<2x40x72xf16, 2880x72x1>) -> (!migraphx.shaped<2x40xf16, 40x1>, !migraphx.shaped<2x40x16xf16, 640x16x1>)}> ({
  ^bb0(%0: !migraphx.shaped<2x40x16xf16, 640x16x1>, %1: !migraphx.shaped<2x16x72xf16, 1152x72x1>, %2: !migraphx.shaped<2x72x16xf16, 1152x16x1>, %3: !migraphx.shaped<2x40x72xf16, 2880x72x1>):
    %4 = "migraphx.reshape"(%1) <{dims = [-1 : i64, 1 : i64, 16 : i64, 72 : i64]}> : (!migraphx.shaped<2x16x72xf16, 1152x72x1>) -> !migraphx.shaped<2x1x16x72xf16, 1152x1152x72x1>
    %5 = "migraphx.multibroadcast"(%4) <{out_lens = [2 : i64, 1 : i64, 16 : i64, 72 : i64]}> : (!migraphx.shaped<2x1x16x72xf16, 1152x1152x72x1>) -> !migraphx.shaped<2x1x16x72xf16, 1152x0x72x1>
    %6 = "migraphx.reshape"(%5) <{dims = [2 : i64, 16 : i64, 72 : i64]}> : (!migraphx.shaped<2x1x16x72xf16, 1152x0x72x1>) -> !migraphx.shaped<2x16x72xf16, 1152x72x1>
    %7 = "migraphx.reshape"(%2) <{dims = [-1 : i64, 1 : i64, 72 : i64, 16 : i64]}> : (!migraphx.shaped<2x72x16xf16, 1152x16x1>) -> !migraphx.shaped<2x1x72x16xf16, 1152x1152x16x1>
    %8 = "migraphx.multibroadcast"(%7) <{out_lens = [2 : i64, 1 : i64, 72 : i64, 16 : i64]}> : (!migraphx.shaped<2x1x72x16xf16, 1152x1152x16x1>) -> !migraphx.shaped<2x1x72x16xf16, 1152x0x16x1>
    %9 = "migraphx.reshape"(%8) <{dims = [2 : i64, 72 : i64, 16 : i64]}> : (!migraphx.shaped<2x1x72x16xf16, 1152x0x16x1>) -> !migraphx.shaped<2x72x16xf16, 1152x16x1>
    %10 = "migraphx.dot"(%0, %6) : (!migraphx.shaped<2x40x16xf16, 640x16x1>, !migraphx.shaped<2x16x72xf16, 1152x72x1>) -> !migraphx.shaped<2x40x72xf16, 2880x72x1>
    %11 = "migraphx.add"(%10, %3) : (!migraphx.shaped<2x40x72xf16, 2880x72x1>, !migraphx.shaped<2x40x72xf16, 2880x72x1>) -> !migraphx.shaped<2x40x72xf16, 2880x72x1>
    %12 = "migraphx.literal"() <{value = dense<[[0], [1], [2], [3], [4], [5], [6], [7], [8], [9], [10], [11], [12], [13], [14], [15], [16], [17], [18], [19], [20], [21], [22], [23], [24], [25], [26], [27], [28], [29], [30], [31], [32], [33], [34], [35], [36], [37], [38], [39]]> : tensor<40x1xi32>}> : () -> !migraphx.shaped<40x1xi32, 1x1>
    %13 = "migraphx.literal"() <{value = dense<[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 42, 43, 44, 45, 46, 47, 48, 49, 50, 51, 52, 53, 54, 55, 56, 57, 58, 59, 60, 61, 62, 63, 64, 65, 66, 67, 68, 69, 70, 71]> : tensor<72xi32>}> : () -> !migraphx.shaped<72xi32, 1>
    %14 = "migraphx.reshape"(%13) <{dims = [1 : i64, 1 : i64, 72 : i64]}> : (!migraphx.shaped<72xi32, 1>) -> !migraphx.shaped<1x1x72xi32, 72x72x1>
    %15 = "migraphx.multibroadcast"(%14) <{out_lens = [2 : i64, 40 : i64, 72 : i64]}> : (!migraphx.shaped<1x1x72xi32, 72x72x1>) -> !migraphx.shaped<2x40x72xi32, 0x0x1>
    %16 = "migraphx.reshape"(%12) <{dims = [1 : i64, 40 : i64, 1 : i64]}> : (!migraphx.shaped<40x1xi32, 1x1>) -> !migraphx.shaped<1x40x1xi32, 40x1x1>
    %17 = "migraphx.multibroadcast"(%16) <{out_lens = [2 : i64, 40 : i64, 72 : i64]}> : (!migraphx.shaped<1x40x1xi32, 40x1x1>) -> !migraphx.shaped<2x40x72xi32, 0x1x0>
    %18 = "migraphx.greater"(%15, %17) : (!migraphx.shaped<2x40x72xi32, 0x0x1>, !migraphx.shaped<2x40x72xi32, 0x1x0>) -> !migraphx.shaped<2x40x72xi32, 2880x72x1>
    %19 = "migraphx.literal"() <{value = dense<0xfc00> : tensor<1xf16>}> : () -> !migraphx.shaped<1xf16, 1>
    %20 = "migraphx.multibroadcast"(%19) <{out_lens = [2 : i64, 40 : i64, 72 : i64]}> : (!migraphx.shaped<1xf16, 1>) -> !migraphx.shaped<2x40x72xf16, 0x0x0>
    %21 = "migraphx.convert"(%18) : (!migraphx.shaped<2x40x72xi32, 2880x72x1>) -> !migraphx.shaped<2x40x72xi8, 2880x72x1>
    %22 = "migraphx.where"(%21, %20, %11) : (!migraphx.shaped<2x40x72xi8, 2880x72x1>, !migraphx.shaped<2x40x72xf16, 0x0x0>, !migraphx.shaped<2x40x72xf16, 2880x72x1>) -> !migraphx.shaped<2x40x72xf16, 2880x72x1>
    %23 = "migraphx.reduce_max"(%22) <{axes = [2 : i64]}> : (!migraphx.shaped<2x40x72xf16, 2880x72x1>) -> !migraphx.shaped<2x40x1xf16, 40x1x1>
    %24 = "migraphx.sub"(%22, %23) : (!migraphx.shaped<2x40x72xf16, 2880x72x1>, !migraphx.shaped<2x40x1xf16, 40x1x1>) -> !migraphx.shaped<2x40x72xf16, 2880x72x1>
    %25 = "migraphx.exp"(%24) : (!migraphx.shaped<2x40x72xf16, 2880x72x1>) -> !migraphx.shaped<2x40x72xf16, 2880x72x1>
    %26 = "migraphx.reduce_sum"(%25) <{axes = [2 : i64]}> : (!migraphx.shaped<2x40x72xf16, 2880x72x1>) -> !migraphx.shaped<2x40x1xf16, 40x1x1>
    %27 = "migraphx.div"(%25, %26) : (!migraphx.shaped<2x40x72xf16, 2880x72x1>, !migraphx.shaped<2x40x1xf16, 40x1x1>) -> !migraphx.shaped<2x40x72xf16, 2880x72x1>
    %28 = "migraphx.dot"(%27, %9) : (!migraphx.shaped<2x40x72xf16, 2880x72x1>, !migraphx.shaped<2x72x16xf16, 1152x16x1>) -> !migraphx.shaped<2x40x16xf16, 640x16x1>
    %29 = "migraphx.log"(%26) : (!migraphx.shaped<2x40x1xf16, 40x1x1>) -> !migraphx.shaped<2x40x1xf16, 40x1x1>
    %30 = "migraphx.add"(%29, %23) : (!migraphx.shaped<2x40x1xf16, 40x1x1>, !migraphx.shaped<2x40x1xf16, 40x1x1>) -> !migraphx.shaped<2x40x1xf16, 40x1x1>
    %31 = "migraphx.reshape"(%30) <{dims = [-1 : i64, 40 : i64]}> : (!migraphx.shaped<2x40x1xf16, 40x1x1>) -> !migraphx.shaped<2x40xf16, 40x1>
    "func.return"(%31, %28) : (!migraphx.shaped<2x40xf16, 40x1>, !migraphx.shaped<2x40x16xf16, 640x16x1>) -> ()
  }) {mixr.reference} : () -> ()
}) : () -> ()
