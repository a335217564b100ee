// The first command fails unless each error is on its marked line.
// RUN: mixr-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: error: migraphx.add gives 2x3xf32, but its result is declared as 2x3xf16
func.func @f(%a: !migraphx.shaped<2x3xf32, 3x1>) {
  // expected-error @+1
  %0 = migraphx.add %a, %a : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf16, 3x1>
  return
}

// -----

// CHECK: error: migraphx.add cannot broadcast 2x3xf32 and 3x2xf32
func.func @f(%a: !migraphx.shaped<2x3xf32, 3x1>, %b: !migraphx.shaped<3x2xf32, 2x1>) {
  // expected-error @+1
  %0 = migraphx.add %a, %b : <2x3xf32, 3x1>, <3x2xf32, 2x1> -> <2x3xf32, 3x1>
  return
}

// -----

// CHECK: error: migraphx.equal needs one element type
func.func @f(%a: !migraphx.shaped<2x3xf32, 3x1>, %i: !migraphx.shaped<2x3xi8, 3x1>) {
  // expected-error @+1
  %0 = migraphx.equal %a, %i : <2x3xf32, 3x1>, <2x3xi8, 3x1> -> <2x3xf32, 3x1>
  return
}

// -----

// CHECK: error: migraphx.erf needs floats
func.func @f(%i: !migraphx.shaped<2x3xi8, 3x1>) {
  // expected-error @+1
  %0 = migraphx.erf %i : <2x3xi8, 3x1> -> <2x3xi8, 3x1>
  return
}

// -----

// CHECK: error: migraphx.where needs a condition of 8-bit integers
func.func @f(%a: !migraphx.shaped<2x3xf32, 3x1>) {
  // expected-error @+1
  %0 = migraphx.where %a, %a, %a : <2x3xf32, 3x1>, <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  return
}

// -----

// CHECK: error: migraphx.convert gives 2x3xf16
func.func @f(%a: !migraphx.shaped<2x3xf32, 3x1>) {
  // expected-error @+1
  %0 = migraphx.convert %a : <2x3xf32, 3x1> to <3x2xf16, 2x1>
  return
}

// -----

// CHECK: error: migraphx.literal holds a tensor<2xi8>
func.func @f() {
  // expected-error @+1
  %0 = migraphx.literal(dense<[1, 2]> : tensor<2xi8>) : <3xi8, 1>
  return
}

// -----

// CHECK: error: migraphx.transpose permutation [0, 0] must name each axis
func.func @f(%a: !migraphx.shaped<2x3xf32, 3x1>) {
  // expected-error @+1
  %0 = migraphx.transpose %a {permutation = [0, 0]} : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  return
}

// -----

// CHECK: error: migraphx.reshape dims [4] cannot hold the 6 elements
func.func @f(%a: !migraphx.shaped<2x3xf32, 3x1>) {
  // expected-error @+1
  %0 = migraphx.reshape %a {dims = [4]} : <2x3xf32, 3x1> -> <4xf32, 1>
  return
}

// -----

// CHECK: error: migraphx.reshape dims [-1, -1] may leave only one
func.func @f(%a: !migraphx.shaped<2x3xf32, 3x1>) {
  // expected-error @+1
  %0 = migraphx.reshape %a {dims = [-1, -1]} : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  return
}

// -----

// CHECK: error: migraphx.reshape dims [2, 4] cannot hold the [3*arg0_0] elements of [arg0_0]x3xf32
func.func @f(%a: !migraphx.shaped<?x3xf32, 3x1>) {
  // expected-error @+1
  %0 = migraphx.reshape %a {dims = [2, 4]} : <?x3xf32, 3x1> -> <2x4xf32, 4x1>
  return
}

// -----

// CHECK: error: migraphx.slice cannot take [1, 4) from axis 1
func.func @f(%a: !migraphx.shaped<2x3xf32, 3x1>) {
  // expected-error @+1
  %0 = migraphx.slice %a {axes = [1], starts = [1], ends = [4]} : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  return
}

// -----

// CHECK: error: migraphx.multibroadcast cannot repeat 2x3xf32 to 2x4xf32
func.func @f(%a: !migraphx.shaped<2x3xf32, 3x1>) {
  // expected-error @+1
  %0 = migraphx.multibroadcast %a {out_lens = [2, 4]} : <2x3xf32, 3x1> -> <2x4xf32, 3x0>
  return
}

// -----

// CHECK: error: migraphx.unpack needs 8-bit integers
func.func @f(%a: !migraphx.shaped<2x3xf32, 3x1>) {
  // expected-error @+1
  %0 = migraphx.unpack %a {axis = 0} : <2x3xf32, 3x1> -> <4x3xi8, 3x1>
  return
}

// -----

// CHECK: error: migraphx.softmax names axis 2
func.func @f(%a: !migraphx.shaped<2x3xf32, 3x1>) {
  // expected-error @+1
  %0 = migraphx.softmax %a {axis = 2} : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  return
}

// -----

// CHECK: error: migraphx.reduce_sum gives 2x1xf32
func.func @f(%a: !migraphx.shaped<2x3xf32, 3x1>) {
  // expected-error @+1
  %0 = migraphx.reduce_sum %a {axes = [1]} : <2x3xf32, 3x1> -> <2xf32, 1>
  return
}

// -----

// CHECK: error: migraphx.dot cannot multiply 2x3xf32 and 2x3xf32: 3 columns meet 2 rows
func.func @f(%a: !migraphx.shaped<2x3xf32, 3x1>) {
  // expected-error @+1
  %0 = migraphx.dot %a, %a : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  return
}

// -----

// CHECK: error: migraphx.dot cannot multiply 3x2x2xf32 and 2x2x2xf32: their batch axes differ
func.func @f(%a: !migraphx.shaped<3x2x2xf32, 4x2x1>, %b: !migraphx.shaped<2x2x2xf32, 4x2x1>) {
  // expected-error @+1
  %0 = migraphx.dot %a, %b : <3x2x2xf32, 4x2x1>, <2x2x2xf32, 4x2x1> -> <3x2x2xf32, 4x2x1>
  return
}

// -----

// CHECK: error: migraphx.quant_dot needs scales for f4E2M1FN
func.func @f(%x: !migraphx.shaped<2x2xf4E2M1FN, 2x1>) {
  // expected-error @+1
  %0 = migraphx.quant_dot %x, %x : <2x2xf4E2M1FN, 2x1>, <2x2xf4E2M1FN, 2x1> -> <2x2xf32, 2x1>
  return
}

// -----

// CHECK: error: migraphx.quant_dot needs a scale for both operands or for neither
func.func @f(%x: !migraphx.shaped<2x2xf4E2M1FN, 2x1>, %s: !migraphx.shaped<2x2xf8E8M0FNU, 2x1>) {
  // expected-error @+1
  %0 = migraphx.quant_dot %x scaled by %s, %x : <2x2xf4E2M1FN, 2x1> scaled by <2x2xf8E8M0FNU, 2x1>, <2x2xf4E2M1FN, 2x1> -> <2x2xf32, 2x1>
  return
}

// -----

// CHECK: error: migraphx.convolution cannot apply the filter 4x2x3xf16 to 1x4x5xf16
func.func @f(%x: !migraphx.shaped<1x4x5xf16, 20x5x1>, %w: !migraphx.shaped<4x2x3xf16, 6x3x1>) {
  // expected-error @+1
  %0 = migraphx.convolution %x, %w {dilation = [1], group = 1, padding = [1, 0], stride = [2]} : <1x4x5xf16, 20x5x1>, <4x2x3xf16, 6x3x1> -> <1x4x5xf16, 20x5x1>
  return
}

// -----

// CHECK: error: migraphx.convolution needs 2 values of 0 or more for padding
func.func @f(%x: !migraphx.shaped<1x4x5xf16, 20x5x1>, %w: !migraphx.shaped<4x2x3xf16, 6x3x1>) {
  // expected-error @+1
  %0 = migraphx.convolution %x, %w {dilation = [1], group = 2, padding = [1], stride = [2]} : <1x4x5xf16, 20x5x1>, <4x2x3xf16, 6x3x1> -> <1x4x5xf16, 20x5x1>
  return
}

// -----

// CHECK: error: migraphx.resize has the unknown mode 'area'
func.func @f(%a: !migraphx.shaped<2x3xf32, 3x1>) {
  // expected-error @+1
  %0 = migraphx.resize %a {mode = "area", sizes = [2, 3]} : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  return
}

// -----

// CHECK: error: migraphx.resize needs either scales or sizes
func.func @f(%a: !migraphx.shaped<2x3xf32, 3x1>) {
  // expected-error @+1
  %0 = migraphx.resize %a {mode = "linear"} : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  return
}

// -----

// CHECK: error: a shaped type needs one stride an axis
// expected-error @+1
func.func private @f(!migraphx.shaped<2x3xf32, 1>)

// -----

// CHECK: error: simt.pick needs one of its 4 elements for each of the result's
func.func @f(%v: vector<4xf32>) {
  // expected-error @+1
  %0 = simt.pick %v {elements = [0, 4]} : vector<4xf32> -> vector<2xf32>
  return
}

// -----

// CHECK: error: simt.integers has 3 values for vector<2xi32>
func.func @f() {
  // expected-error @+1
  %0 = simt.integers {values = [0, 1, 2]} -> vector<2xi32>
  return
}

// -----

// CHECK: error: migraphx.iota gives integers of 32 or 64 bits, but is declared as 4xf16
func.func @f() {
  // expected-error @+1
  %0 = migraphx.iota {axis = 0} : <4xf16, 1>
  return
}
