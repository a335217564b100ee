// RUN: mixr-opt %s | mixr-opt | filecheck %s
// RUN: mixr-opt %s --mlir-print-op-generic | mixr-opt | filecheck %s

// CHECK-LABEL: func.func @literals
func.func @literals() {
  // CHECK-NEXT: migraphx.literal(dense<1.250000e-01> : tensor<1xf16>) : <2x3xf16, 0x0>
  %0 = migraphx.literal(dense<1.250000e-01> : tensor<1xf16>) : <2x3xf16, 0x0>
  // CHECK-NEXT: migraphx.literal(dense<[-1, 2]> : tensor<2xsi8>) : <2xsi8, 1>
  %1 = migraphx.literal(dense<[-1, 2]> : tensor<2xsi8>) : <2xsi8, 1>
  // CHECK-NEXT: migraphx.literal(dense<[0.000000e+00, -0.000000e+00]> : tensor<2xf32>) : <2xf32, 1>
  %2 = migraphx.literal(dense<[0.000000e+00, -0.000000e+00]> : tensor<2xf32>) : <2xf32, 1>
  // CHECK-NEXT: migraphx.literal(dense<0x{{FC00|fc00}}> : tensor<1xf16>) : <f16>
  %3 = migraphx.literal(dense<0xFC00> : tensor<1xf16>) : <f16>
  // CHECK-NEXT: migraphx.literal(dense<[1.000000e+00, 2.000000e+00]> : tensor<2xf32>)
  %4 = migraphx.literal(dense<"0x0000803F00000040"> : tensor<2xf32>) : <2xf32, 1>
  // CHECK-NEXT: migraphx.iota {axis = -1} : <2x3xsi64, 3x1>
  %positions = migraphx.iota {axis = -1 : i64} : <2x3xsi64, 3x1>
  return
}

// CHECK-LABEL: func.func @elementwise
func.func @elementwise(%a: !migraphx.shaped<2x3xf32, 3x1>, %b: !migraphx.shaped<2x3xf32, 3x1>, %i: !migraphx.shaped<2x3xi8, 3x1>) {
  // CHECK-NEXT: migraphx.abs %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %0 = migraphx.abs %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.ceil %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %1 = migraphx.ceil %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.erf %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %2 = migraphx.erf %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.exp %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %3 = migraphx.exp %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.floor %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %4 = migraphx.floor %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.log %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %5 = migraphx.log %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.neg %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %6 = migraphx.neg %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.recip %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %7 = migraphx.recip %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.relu %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %8 = migraphx.relu %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.rsqrt %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %9 = migraphx.rsqrt %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.sigmoid %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %10 = migraphx.sigmoid %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.sqrt %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %11 = migraphx.sqrt %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.tanh %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %12 = migraphx.tanh %a : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.add %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %13 = migraphx.add %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.sub %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %14 = migraphx.sub %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.mul %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %15 = migraphx.mul %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.div %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %16 = migraphx.div %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.pow %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %17 = migraphx.pow %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.max %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %18 = migraphx.max %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.min %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %19 = migraphx.min %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.equal %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %20 = migraphx.equal %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.greater %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %21 = migraphx.greater %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.greater_or_equal %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %22 = migraphx.greater_or_equal %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.less %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %23 = migraphx.less %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.less_or_equal %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %24 = migraphx.less_or_equal %a, %b : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.where %i, %a, %b : <2x3xi8, 3x1>, <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %25 = migraphx.where %i, %a, %b : <2x3xi8, 3x1>, <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.clip %a, %b, %a : <2x3xf32, 3x1>, <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %26 = migraphx.clip %a, %b, %a : <2x3xf32, 3x1>, <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.convert %a : <2x3xf32, 3x1> to <2x3xui8, 3x1>
  %27 = migraphx.convert %a : <2x3xf32, 3x1> to <2x3xui8, 3x1>
  // CHECK-NEXT: migraphx.quantizelinear %a, %b, %i : <2x3xf32, 3x1>, <2x3xf32, 3x1>, <2x3xi8, 3x1> -> <2x3xi8, 3x1>
  %28 = migraphx.quantizelinear %a, %b, %i : <2x3xf32, 3x1>, <2x3xf32, 3x1>, <2x3xi8, 3x1> -> <2x3xi8, 3x1>
  // CHECK-NEXT: migraphx.dequantizelinear %i, %a : <2x3xi8, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %29 = migraphx.dequantizelinear %i, %a : <2x3xi8, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  return
}

// CHECK-LABEL: func.func @views
func.func @views(%a: !migraphx.shaped<2x3xf32, 3x1>, %u: !migraphx.shaped<2x3xui8, 3x1>) {
  // CHECK-NEXT: migraphx.transpose %a {permutation = [1, 0]} : <2x3xf32, 3x1> -> <3x2xf32, 1x3>
  %0 = migraphx.transpose %a {permutation = [1, 0]} : <2x3xf32, 3x1> -> <3x2xf32, 1x3>
  // CHECK-NEXT: migraphx.reshape %a {dims = [-1, 2]} : <2x3xf32, 3x1> -> <3x2xf32, 2x1>
  %1 = migraphx.reshape %a {dims = [-1, 2]} : <2x3xf32, 3x1> -> <3x2xf32, 2x1>
  // CHECK-NEXT: migraphx.slice %a {axes = [1], ends = [3], starts = [1]} : <2x3xf32, 3x1> -> <2x2xf32, 3x1>
  %2 = migraphx.slice %a {axes = [1], ends = [3], starts = [1]} : <2x3xf32, 3x1> -> <2x2xf32, 3x1>
  // CHECK-NEXT: migraphx.broadcast %a {axis = 1, out_lens = [4, 2, 3, 5]} : <2x3xf32, 3x1> -> <4x2x3x5xf32, 0x3x1x0>
  %3 = migraphx.broadcast %a {axis = 1, out_lens = [4, 2, 3, 5]} : <2x3xf32, 3x1> -> <4x2x3x5xf32, 0x3x1x0>
  // CHECK-NEXT: migraphx.multibroadcast %a {out_lens = [2, 4, 3]} : <2x3xf32, 3x1> -> <2x4x3xf32, 3x0x1>
  %4 = migraphx.multibroadcast %a {out_lens = [2, 4, 3]} : <2x3xf32, 3x1> -> <2x4x3xf32, 3x0x1>
  // CHECK-NEXT: migraphx.unpack %u {axis = 1} : <2x3xui8, 3x1> -> <2x6xui8, 6x1>
  %5 = migraphx.unpack %u {axis = 1} : <2x3xui8, 3x1> -> <2x6xui8, 6x1>
  return
}

// CHECK-LABEL: func.func @reductions_and_resize
func.func @reductions_and_resize(%a: !migraphx.shaped<2x3xf32, 3x1>) {
  // CHECK-NEXT: migraphx.reduce_sum %a {axes = [1]} : <2x3xf32, 3x1> -> <2x1xf32, 1x1>
  %0 = migraphx.reduce_sum %a {axes = [1]} : <2x3xf32, 3x1> -> <2x1xf32, 1x1>
  // CHECK-NEXT: migraphx.reduce_mean %a {axes = [1]} : <2x3xf32, 3x1> -> <2x1xf32, 1x1>
  %1 = migraphx.reduce_mean %a {axes = [1]} : <2x3xf32, 3x1> -> <2x1xf32, 1x1>
  // CHECK-NEXT: migraphx.reduce_max %a {axes = [1]} : <2x3xf32, 3x1> -> <2x1xf32, 1x1>
  %2 = migraphx.reduce_max %a {axes = [1]} : <2x3xf32, 3x1> -> <2x1xf32, 1x1>
  // CHECK-NEXT: migraphx.softmax %a {axis = 0} : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %3 = migraphx.softmax %a {axis = 0} : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.resize %a {mode = "nearest", nearest_mode = "ceil", sizes = [3, 1]} : <2x3xf32, 3x1> -> <3x1xf32, 1x1>
  %4 = migraphx.resize %a {mode = "nearest", nearest_mode = "ceil", sizes = [3, 1]} : <2x3xf32, 3x1> -> <3x1xf32, 1x1>
  // CHECK-NEXT: migraphx.resize %a {cubic_coeff_a = -5.000000e-01, mode = "cubic", scales = [1.000000e+00, 1.500000e+00]} : <2x3xf32, 3x1> -> <2x4xf32, 4x1>
  %5 = migraphx.resize %a {cubic_coeff_a = -5.000000e-01, mode = "cubic", scales = [1.000000e+00, 1.500000e+00]} : <2x3xf32, 3x1> -> <2x4xf32, 4x1>
  return
}

// CHECK-LABEL: func.func @dots
func.func @dots(%h: !migraphx.shaped<2x2xbf16, 2x1>, %e: !migraphx.shaped<2x2xf8E4M3FNUZ, 2x1>, %x: !migraphx.shaped<2x2xf4E2M1FN, 2x1>, %y: !migraphx.shaped<2x2xf4E2M1FN, 2x1>, %sx: !migraphx.shaped<2x2xf8E8M0FNU, 2x1>, %sy: !migraphx.shaped<2x2xf8E8M0FNU, 2x1>) {
  // CHECK-NEXT: migraphx.dot %h, %h {perf_config = "v3:1"} : <2x2xbf16, 2x1>, <2x2xbf16, 2x1> -> <2x2xbf16, 2x1>
  %0 = migraphx.dot %h, %h {perf_config = "v3:1"} : <2x2xbf16, 2x1>, <2x2xbf16, 2x1> -> <2x2xbf16, 2x1>
  // CHECK-NEXT: migraphx.quant_dot %e, %e : <2x2xf8E4M3FNUZ, 2x1>, <2x2xf8E4M3FNUZ, 2x1> -> <2x2xf32, 2x1>
  %1 = migraphx.quant_dot %e, %e : <2x2xf8E4M3FNUZ, 2x1>, <2x2xf8E4M3FNUZ, 2x1> -> <2x2xf32, 2x1>
  // CHECK-NEXT: migraphx.quant_dot %x scaled by %sx, %y scaled by %sy : <2x2xf4E2M1FN, 2x1> scaled by <2x2xf8E8M0FNU, 2x1>, <2x2xf4E2M1FN, 2x1> scaled by <2x2xf8E8M0FNU, 2x1> -> <2x2xf32, 2x1>
  %2 = migraphx.quant_dot %x scaled by %sx, %y scaled by %sy : <2x2xf4E2M1FN, 2x1> scaled by <2x2xf8E8M0FNU, 2x1>, <2x2xf4E2M1FN, 2x1> scaled by <2x2xf8E8M0FNU, 2x1> -> <2x2xf32, 2x1>
  return
}

// CHECK-LABEL: func.func @convolutions
func.func @convolutions(%x: !migraphx.shaped<1x4x5xf16, 20x5x1>, %w: !migraphx.shaped<4x2x3xf16, 6x3x1>, %i: !migraphx.shaped<1x4x5xi8, 20x5x1>, %j: !migraphx.shaped<4x2x3xi8, 6x3x1>) {
  // CHECK-NEXT: migraphx.convolution %x, %w {dilation = [1], group = 2, padding = [1, 0], stride = [2]} : <1x4x5xf16, 20x5x1>, <4x2x3xf16, 6x3x1> -> <1x4x2xf16, 8x2x1>
  %0 = migraphx.convolution %x, %w {dilation = [1], group = 2, padding = [1, 0], stride = [2]} : <1x4x5xf16, 20x5x1>, <4x2x3xf16, 6x3x1> -> <1x4x2xf16, 8x2x1>
  // CHECK-NEXT: migraphx.quant_convolution %i, %j {dilation = [1], group = 2, padding = [1, 0], stride = [2]} : <1x4x5xi8, 20x5x1>, <4x2x3xi8, 6x3x1> -> <1x4x2xi32, 8x2x1>
  %1 = migraphx.quant_convolution %i, %j {dilation = [1], group = 2, padding = [1, 0], stride = [2]} : <1x4x5xi8, 20x5x1>, <4x2x3xi8, 6x3x1> -> <1x4x2xi32, 8x2x1>
  // CHECK-NEXT: migraphx.backwards_data_convolution %x, %w {dilation = [1], group = 2, padding = [1, 0], stride = [2]} : <1x4x5xf16, 20x5x1>, <4x2x3xf16, 6x3x1> -> <1x4x10xf16, 40x10x1>
  %2 = migraphx.backwards_data_convolution %x, %w {dilation = [1], group = 2, padding = [1, 0], stride = [2]} : <1x4x5xf16, 20x5x1>, <4x2x3xf16, 6x3x1> -> <1x4x10xf16, 40x10x1>
  return
}
