// RUN: mixr-opt %s --fuse | filecheck %s
// Each of these graphs is one kernel, and is checked whole.

// The reshape collapses axes that are apart in memory. It is a copy through an index map.
func.func @reshape(%x: !migraphx.shaped<4x50x16xf32, 800x16x1>) -> !migraphx.shaped<50x64xf32, 64x1> {
  %0 = migraphx.transpose %x {permutation = [1, 0, 2]} : <4x50x16xf32, 800x16x1> -> <50x4x16xf32, 16x800x1>
  %1 = migraphx.reshape %0 {dims = [50, 64]} : <50x4x16xf32, 16x800x1> -> <50x64xf32, 64x1>
  return %1 : !migraphx.shaped<50x64xf32, 64x1>
}

// CHECK-LABEL: @reshape(
// CHECK:       kernel.map_reduce rows(i0: 50, i1: 4, i2: 16) {
// CHECK-NEXT:    %x_1 = kernel.load %x_buffer[800*i1 + 16*i0 + i2] : memref<3200xf32>
// CHECK-NEXT:    kernel.store %x_1, %out[64*i0 + 16*i1 + i2] : memref<3200xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  host.result

// The sum is taken in f32, and rounded once.
func.func @reduction(%x: !migraphx.shaped<300x256xf16, 256x1>) -> !migraphx.shaped<300x1xf16, 1x1> {
  %0 = migraphx.reduce_mean %x {axes = [1]} : <300x256xf16, 256x1> -> <300x1xf16, 1x1>
  return %0 : !migraphx.shaped<300x1xf16, 1x1>
}

// CHECK-LABEL: @reduction(
// CHECK:       kernel.map_reduce rows(i: 300) reduced(r: 256) {
// CHECK-NEXT:    %x_1 = kernel.load %x_buffer[256*i + r] : memref<76800xf16>
// CHECK-NEXT:    %wide = arith.extf %x_1 : f16 to f32
// CHECK-NEXT:    %row_sum = kernel.reduce addf %wide over(r) : f32
// CHECK-NEXT:    %constant = arith.constant 2.560000e+02 : f32
// CHECK-NEXT:    %quotient = arith.divf %row_sum, %constant : f32
// CHECK-NEXT:    %narrow = arith.truncf %quotient : f32 to f16
// CHECK-NEXT:    kernel.store %narrow, %out[i] : memref<300xf16>
// CHECK-NEXT:  }
// CHECK-NEXT:  host.result

// Both reductions and the result are one kernel.
func.func @softmax(%x: !migraphx.shaped<300x256xf32, 256x1>) -> !migraphx.shaped<300x256xf32, 256x1> {
  %0 = migraphx.softmax %x {axis = 1} : <300x256xf32, 256x1> -> <300x256xf32, 256x1>
  return %0 : !migraphx.shaped<300x256xf32, 256x1>
}

// CHECK-LABEL: @softmax(
// CHECK:       kernel.map_reduce rows(i: 300) columns(j: 256) reduced(r: 256) {
// CHECK-NEXT:    %x_1 = kernel.load %x_buffer[256*i + j] : memref<76800xf32>
// CHECK-NEXT:    %x_2 = kernel.load %x_buffer[256*i + r] : memref<76800xf32>
// CHECK-NEXT:    %row_max = kernel.reduce maximumf %x_2 over(r) : f32
// CHECK-NEXT:    %difference = arith.subf %x_1, %row_max : f32
// CHECK-NEXT:    %exp = math.exp %difference : f32
// CHECK-NEXT:    %constant = arith.constant 1.000000e+00 : f32
// CHECK-NEXT:    %difference_1 = arith.subf %x_2, %row_max : f32
// CHECK-NEXT:    %exp_1 = math.exp %difference_1 : f32
// CHECK-NEXT:    %row_sum = kernel.reduce addf %exp_1 over(r) : f32
// CHECK-NEXT:    %quotient = arith.divf %constant, %row_sum : f32
// CHECK-NEXT:    %product = arith.mulf %exp, %quotient : f32
// CHECK-NEXT:    kernel.store %product, %out[256*i + j] : memref<76800xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  host.result

// B is stored transposed, and a bias and a relu follow.
func.func @dot(%a: !migraphx.shaped<256x512xf16, 512x1>, %b: !migraphx.shaped<512x128xf16, 1x512>,
    %bias: !migraphx.shaped<256x128xf16, 0x1>) -> !migraphx.shaped<256x128xf16, 128x1> {
  %0 = migraphx.dot %a, %b : <256x512xf16, 512x1>, <512x128xf16, 1x512> -> <256x128xf16, 128x1>
  %1 = migraphx.add %0, %bias : <256x128xf16, 128x1>, <256x128xf16, 0x1> -> <256x128xf16, 128x1>
  %2 = migraphx.relu %1 : <256x128xf16, 128x1> -> <256x128xf16, 128x1>
  return %2 : !migraphx.shaped<256x128xf16, 128x1>
}

// CHECK-LABEL: @dot(
// CHECK:       kernel.contract m(m: 256) n(n: 128) k(k: 512) lhs {
// CHECK-NEXT:    %a_1 = kernel.load %a_buffer[512*m + k] : memref<131072xf16>
// CHECK-NEXT:    kernel.yield %a_1 : f16
// CHECK-NEXT:  } rhs {
// CHECK-NEXT:    %b_1 = kernel.load %b_buffer[512*n + k] : memref<65536xf16>
// CHECK-NEXT:    kernel.yield %b_1 : f16
// CHECK-NEXT:  } epilogue(%acc: f32) {
// CHECK-NEXT:    %bias_1 = kernel.load %bias_buffer[n] : memref<128xf16>
// CHECK-NEXT:    %wide = arith.extf %bias_1 : f16 to f32
// CHECK-NEXT:    %sum = arith.addf %acc, %wide : f32
// CHECK-NEXT:    %constant = arith.constant 0.000000e+00 : f32
// CHECK-NEXT:    %max = arith.maximumf %sum, %constant : f32
// CHECK-NEXT:    %narrow = arith.truncf %max : f32 to f16
// CHECK-NEXT:    kernel.store %narrow, %out[128*m + n] : memref<32768xf16>
// CHECK-NEXT:  }
// CHECK-NEXT:  host.result

// An implicit GEMM: the window is an index map, and the padding is its predicate.
func.func @convolution(%x: !migraphx.shaped<1x16x15x15xf16, 3600x225x15x1>,
    %w: !migraphx.shaped<64x16x3x3xf16, 144x9x3x1>) -> !migraphx.shaped<1x64x8x15xf16, 7680x120x15x1> {
  %0 = migraphx.convolution %x, %w {dilation = [1, 1], group = 1, padding = [1, 0, 1, 2], stride = [2, 1]}
      : <1x16x15x15xf16, 3600x225x15x1>, <64x16x3x3xf16, 144x9x3x1> -> <1x64x8x15xf16, 7680x120x15x1>
  return %0 : !migraphx.shaped<1x64x8x15xf16, 7680x120x15x1>
}

// CHECK-LABEL: @convolution(
// CHECK:       kernel.contract m(m0: 8, m1: 15) n(n: 64) k(k0: 16, k1: 3, k2: 3) if 0 <= 2*m0 + k1 - 1 < 15 and 0 <= m1 + k2 < 15 lhs {
// CHECK-NEXT:    %x_1 = kernel.load %x_buffer[225*k0 + 30*m0 + 15*k1 + m1 + k2 - 15] if 0 <= 2*m0 + k1 - 1 < 15 and 0 <= m1 + k2 < 15 : memref<3600xf16>
// CHECK-NEXT:    kernel.yield %x_1 : f16
// CHECK-NEXT:  } rhs {
// CHECK-NEXT:    %w_1 = kernel.load %w_buffer[144*n + 9*k0 + 3*k1 + k2] : memref<9216xf16>
// CHECK-NEXT:    kernel.yield %w_1 : f16
// CHECK-NEXT:  } epilogue(%acc: f32) {
// CHECK-NEXT:    %narrow = arith.truncf %acc : f32 to f16
// CHECK-NEXT:    kernel.store %narrow, %out[120*n + 15*m0 + m1] : memref<7680xf16>
// CHECK-NEXT:  }
// CHECK-NEXT:  host.result

// The bias is the first argument and the last operand.
func.func @attention(%bias: !migraphx.shaped<128x1024xf16, 0x1>, %q: !migraphx.shaped<128x64xf16, 64x1>,
    %k: !migraphx.shaped<64x1024xf16, 1x64>, %v: !migraphx.shaped<1024x32xf16, 32x1>)
    -> !migraphx.shaped<128x32xf16, 32x1> {
  %0 = migraphx.dot %q, %k : <128x64xf16, 64x1>, <64x1024xf16, 1x64> -> <128x1024xf16, 1024x1>
  %1 = migraphx.add %0, %bias : <128x1024xf16, 1024x1>, <128x1024xf16, 0x1> -> <128x1024xf16, 1024x1>
  %2 = migraphx.softmax %1 {axis = 1} : <128x1024xf16, 1024x1> -> <128x1024xf16, 1024x1>
  %3 = migraphx.dot %2, %v : <128x1024xf16, 1024x1>, <1024x32xf16, 32x1> -> <128x32xf16, 32x1>
  return %3 : !migraphx.shaped<128x32xf16, 32x1>
}

// CHECK-LABEL: @attention(
// CHECK:       kernel.attention seq_q(q: 128) head_dim_v(dv: 32) seq_kv(kv: 1024) head_dim(d: 64) softmax query {
// CHECK-NEXT:    %q_1 = kernel.load %q_buffer[64*q + d] : memref<8192xf16>
// CHECK-NEXT:    kernel.yield %q_1 : f16
// CHECK-NEXT:  } key {
// CHECK-NEXT:    %k_1 = kernel.load %k_buffer[64*kv + d] : memref<65536xf16>
// CHECK-NEXT:    kernel.yield %k_1 : f16
// CHECK-NEXT:  } value {
// CHECK-NEXT:    %v_1 = kernel.load %v_buffer[32*kv + dv] : memref<32768xf16>
// CHECK-NEXT:    kernel.yield %v_1 : f16
// CHECK-NEXT:  } score(%qk: f32) {
// CHECK-NEXT:    %bias_1 = kernel.load %bias_buffer[kv] : memref<1024xf16>
// CHECK-NEXT:    %wide = arith.extf %bias_1 : f16 to f32
// CHECK-NEXT:    %sum = arith.addf %qk, %wide : f32
// CHECK-NEXT:    kernel.yield %sum : f32
// CHECK-NEXT:  } epilogue(%acc: f32, %row_max: f32, %row_sum: f32) {
// CHECK-NEXT:    %constant = arith.constant 1.000000e+00 : f32
// CHECK-NEXT:    %quotient = arith.divf %constant, %row_sum : f32
// CHECK-NEXT:    %product = arith.mulf %acc, %quotient : f32
// CHECK-NEXT:    %narrow = arith.truncf %product : f32 to f16
// CHECK-NEXT:    kernel.store %narrow, %out[32*q + dv] : memref<4096xf16>
// CHECK-NEXT:  }
// CHECK-NEXT:  host.result

// Taps and weights depend on the output index alone, so they are tables.
func.func @resize(%x: !migraphx.shaped<3x2x64xf32, 128x64x1>) -> !migraphx.shaped<3x4x64xf32, 256x64x1> {
  %0 = migraphx.resize %x {mode = "linear", scales = [1.0, 2.0, 1.0]}
      : <3x2x64xf32, 128x64x1> -> <3x4x64xf32, 256x64x1>
  return %0 : !migraphx.shaped<3x4x64xf32, 256x64x1>
}

// CHECK-LABEL: @resize(
// CHECK:       %first = host.constant {table, value = dense<[-1, 0, 0, 1]> : tensor<4xi32>} -> memref<4xi32>
// CHECK-NEXT:  %weights = host.constant {table, value = dense<[
// CHECK-NEXT:    [0.25, 0.75, 0.25, 0.75],
// CHECK-NEXT:    [0.75, 0.25, 0.75, 0.25]]> : tensor<2x4xf32>} -> memref<8xf32>
// CHECK-NEXT:  kernel.resample kept(i0: 3, i1: 64) outputs(o: 4) sources(s: 2)
// CHECK-NEXT:      taps(2 from %first by %weights : memref<4xi32>, memref<8xf32>) source {
// CHECK-NEXT:    %x_1 = kernel.load %x_buffer[128*i0 + 64*s + i1] : memref<384xf32>
// CHECK-NEXT:    kernel.yield %x_1 : f32
// CHECK-NEXT:  } epilogue(%acc: f32) {
// CHECK-NEXT:    kernel.store %acc, %out[256*i0 + 64*o + i1] : memref<768xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  host.result
