// RUN: mixr-opt %s --infer-shapes | filecheck %s

// A reshape gives the standard shape, whatever its operand's strides. A result keeps its own.
// CHECK-LABEL: @reshape_of_a_broadcast
// CHECK-NEXT:  migraphx.reshape {{.*}} -> <1x1x256x256xf16, 65536x65536x256x1>
// CHECK-NEXT:  migraphx.relu {{.*}} -> <1x1x256x256xf16, 65536x65536x1x256>
func.func @reshape_of_a_broadcast(%x: !migraphx.shaped<1x256x256xf16, 0x0x1>) -> !migraphx.shaped<1x1x256x256xf16, 65536x65536x1x256> {
  %0 = migraphx.reshape %x {dims = [1, 1, 256, 256]} : <1x256x256xf16, 0x0x1> -> <1x1x256x256xf16, 0x0x0x1>
  %1 = migraphx.relu %0 : <1x1x256x256xf16, 0x0x0x1> -> <1x1x256x256xf16, 65536x65536x1x256>
  return %1 : !migraphx.shaped<1x1x256x256xf16, 65536x65536x1x256>
}

// CHECK-LABEL: @stale_strides
// CHECK-NEXT:  migraphx.transpose {{.*}} -> <6x4xf32, 1x6>
// CHECK-NEXT:  migraphx.slice {{.*}} -> <2x4xf32, 1x6>
// CHECK-NEXT:  migraphx.broadcast {{.*}} -> <2x4x3xf32, 1x6x0>
// CHECK-NEXT:  migraphx.reshape {{.*}} -> <8x3xf32, 3x1>
func.func @stale_strides(%x: !migraphx.shaped<4x6xf32, 6x1>) -> !migraphx.shaped<8x3xf32, 3x1> {
  %0 = migraphx.transpose %x {permutation = [1, 0]} : <4x6xf32, 6x1> -> <6x4xf32, 4x1>
  %1 = migraphx.slice %0 {axes = [0], starts = [1], ends = [3]} : <6x4xf32, 4x1> -> <2x4xf32, 4x1>
  %2 = migraphx.broadcast %1 {axis = 0, out_lens = [2, 4, 3]} : <2x4xf32, 4x1> -> <2x4x3xf32, 12x3x1>
  %3 = migraphx.reshape %2 {dims = [8, 3]} : <2x4x3xf32, 12x3x1> -> <8x3xf32, 1x8>
  %4 = migraphx.neg %3 : <8x3xf32, 1x8> -> <8x3xf32, 3x1>
  return %4 : !migraphx.shaped<8x3xf32, 3x1>
}
