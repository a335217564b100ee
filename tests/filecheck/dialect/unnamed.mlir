// RUN: mixr-opt %s --split-input-file | filecheck %s
// RUN: mixr-opt %s --split-input-file -p inline-calls,fuse --print-op-generic | mixr-opt --split-input-file > /dev/null

// The dot ties its depths together, and the add ties the broadcast and the residual to its rows.
// CHECK-LABEL: @layer
// CHECK-SAME: <[arg0_0]x[arg0_1]xf16, [arg0_1]x1>
// CHECK-SAME: <[arg0_1]x64xf16, 1x[arg0_1]>
// CHECK-SAME: <[arg0_0]x64xf16, 64x1>) -> !migraphx.shaped<[2*arg0_0]x32xf16, 32x1>
// CHECK: migraphx.multibroadcast {{.*}} -> <[arg0_0]x64xf16, 0x1>
func.func @layer(%x: !migraphx.shaped<?x?xf16, ?x1>, %w: !migraphx.shaped<?x64xf16, 1x?>, %b: !migraphx.shaped<64xf16, 1>, %r: !migraphx.shaped<?x64xf16, 64x1>) -> !migraphx.shaped<?x32xf16, 32x1> {
  %0 = migraphx.dot %x, %w : <?x?xf16, ?x1>, <?x64xf16, 1x?> -> <?x64xf16, 64x1>
  %1 = migraphx.multibroadcast %b : <64xf16, 1> -> <?x64xf16, 0x1>
  %2 = migraphx.add %0, %1 : <?x64xf16, 64x1>, <?x64xf16, 0x1> -> <?x64xf16, 64x1>
  %3 = migraphx.add %r, %2 : <?x64xf16, 64x1>, <?x64xf16, 64x1> -> <?x64xf16, 64x1>
  %4 = migraphx.reshape %3 {dims = [-1, 32]} : <?x64xf16, 64x1> -> <?x32xf16, 32x1>
  return %4 : !migraphx.shaped<?x32xf16, 32x1>
}

// -----

// A `?` stride goes outside of those that are known, so this image keeps its channels last.
// CHECK-LABEL: @image
// CHECK-SAME: <1x8x[arg0_2]x[arg0_3]xf32, [8*arg0_2*arg0_3]x1x[8*arg0_3]x8>
// CHECK-SAME: -> !migraphx.shaped<1x[4*nonempty(arg0_2 - 2)*nonempty(arg0_3 - 2)]xf32,
func.func @image(%x: !migraphx.shaped<1x8x?x?xf32, ?x1x?x8>, %w: !migraphx.shaped<4x8x3x3xf32, 72x9x3x1>) -> !migraphx.shaped<1x?xf32, ?x1> {
  %0 = migraphx.convolution %x, %w {dilation = [1, 1], group = 1, padding = [0, 0, 0, 0], stride = [1, 1]} : <1x8x?x?xf32, ?x1x?x8>, <4x8x3x3xf32, 72x9x3x1> -> <1x4x?x?xf32, ?x?x?x1>
  %1 = migraphx.reshape %0 {dims = [1, -1]} : <1x4x?x?xf32, ?x?x?x1> -> <1x?xf32, ?x1>
  return %1 : !migraphx.shaped<1x?xf32, ?x1>
}

// -----

// CHECK-LABEL: @sum_of_parts
// CHECK-SAME: (%mask: !migraphx.shaped<[arg1_0 + arg2_0]xf32, 1>, %a: !migraphx.shaped<[arg1_0]xf32, 1>
func.func @sum_of_parts(%mask: !migraphx.shaped<?xf32, 1>, %a: !migraphx.shaped<?xf32, 1>, %b: !migraphx.shaped<?xf32, 1>) -> !migraphx.shaped<?xf32, 1> {
  %0 = migraphx.concat %a, %b {axis = 0} : <?xf32, 1>, <?xf32, 1> -> <?xf32, 1>
  %1 = migraphx.mul %0, %mask : <?xf32, 1>, <?xf32, 1> -> <?xf32, 1>
  return %1 : !migraphx.shaped<?xf32, 1>
}

// -----

// A caller and its callee share their symbols.
// CHECK-LABEL: @caller
// CHECK-SAME: <[arg0_0]xf32, 1>, %b: !migraphx.shaped<[arg0_0]xf32, 1>) -> !migraphx.shaped<[arg0_0]xf32, 1>
func.func @caller(%a: !migraphx.shaped<?xf32, 1>, %b: !migraphx.shaped<?xf32, 1>) -> !migraphx.shaped<?xf32, 1> {
  %0 = func.call @callee(%b, %a) : (!migraphx.shaped<?xf32, 1>, !migraphx.shaped<?xf32, 1>) -> !migraphx.shaped<?xf32, 1>
  return %0 : !migraphx.shaped<?xf32, 1>
}
func.func @callee(%a: !migraphx.shaped<?xf32, 1>, %b: !migraphx.shaped<?xf32, 1>) -> !migraphx.shaped<?xf32, 1> {
  %0 = migraphx.sub %a, %b : <?xf32, 1>, <?xf32, 1> -> <?xf32, 1>
  return %0 : !migraphx.shaped<?xf32, 1>
}
