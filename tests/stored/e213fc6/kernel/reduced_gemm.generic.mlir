"builtin.module"() ({
  "func.func"() <{sym_name = "reduced_gemm", function_type = (!migraphx.shaped<70x24xf16, 24x1>, !migraphx.shaped<24x48xf16, 48x1>) -> !migraphx.shaped<70x1xf16, 1x1>}> ({
  ^bb0(%0: !migraphx.shaped<70x24xf16, 24x1>, %1: !migraphx.shaped<24x48xf16, 48x1>):
    %2 = "host.buffer"(%0) : (!migraphx.shaped<70x24xf16, 24x1>) -> memref<1680xf16>
    %3 = "host.buffer"(%1) : (!migraphx.shaped<24x48xf16, 48x1>) -> memref<1152xf16>
    %4 = "host.alloc"() : () -> memref<210xf32>
    "kernel.contract"() <{batch = [], rows = [70 : i64], columns = [3 : i64, 16 : i64], depth = [24 : i64], accumulator = f32}> ({
      %5 = "kernel.load"(%2) <{at = "24*d0 + d3"}> : (memref<1680xf16>) -> f16
      "kernel.yield"(%5) : (f16) -> ()
    }, {
      %6 = "kernel.load"(%3) <{at = "48*d3 + 16*d1 + d2"}> : (memref<1152xf16>) -> f16
      "kernel.yield"(%6) : (f16) -> ()
    }, {
    ^bb0(%total: f32):
      %7 = "math.absf"(%total) <{fastmath = #arith.fastmath<none>}> : (f32) -> f32
      "kernel.store"(%7, %4) <{combiner = "arith.addf", at = "3*d0 + d1"}> : (f32, memref<210xf32>) -> ()
      "kernel.yield"() : () -> ()
    }) : () -> ()
    %8 = "host.alloc"() : () -> memref<70xf16>
    "kernel.map_reduce"() <{rows = [70 : i64], columns = [], reduced = [3 : i64]}> ({
      %9 = "kernel.load"(%4) <{at = "3*d0 + r0"}> : (memref<210xf32>) -> f32
      %10 = "kernel.reduce"(%9) <{combiner = "arith.addf", over = ["r0"]}> : (f32) -> f32
      %11 = "arith.truncf"(%10) : (f32) -> f16
      "kernel.store"(%11, %8) <{at = "d0"}> : (f16, memref<70xf16>) -> ()
      "kernel.yield"() : () -> ()
    }) : () -> ()
    %12 = "host.result"(%8) : (memref<70xf16>) -> !migraphx.shaped<70x1xf16, 1x1>
    "func.return"(%12) : (!migraphx.shaped<70x1xf16, 1x1>) -> ()
  }) {original_func = @reduced_gemm_reference} : () -> ()
  "func.func"() <{sym_name = "reduced_gemm_reference", function_type = (!migraphx.shaped<70x24xf16, 24x1>, !migraphx.shaped<24x48xf16, 48x1>) -> !migraphx.shaped<70x1xf16, 1x1>}> ({
  ^bb0(%0: !migraphx.shaped<70x24xf16, 24x1>, %1: !migraphx.shaped<24x48xf16, 48x1>):
    %2 = "migraphx.dot"(%0, %1) : (!migraphx.shaped<70x24xf16, 24x1>, !migraphx.shaped<24x48xf16, 48x1>) -> !migraphx.shaped<70x48xf16, 48x1>
    %3 = "migraphx.abs"(%2) : (!migraphx.shaped<70x48xf16, 48x1>) -> !migraphx.shaped<70x48xf16, 48x1>
    %4 = "migraphx.reduce_sum"(%3) <{axes = [1 : i64]}> : (!migraphx.shaped<70x48xf16, 48x1>) -> !migraphx.shaped<70x1xf16, 1x1>
    "func.return"(%4) : (!migraphx.shaped<70x1xf16, 1x1>) -> ()
  }) {mixr.reference} : () -> ()
}) : () -> ()
