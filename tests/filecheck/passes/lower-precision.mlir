// RUN: mixr-opt %s --lower-precision=to=bf16 | filecheck %s

// Only the dot's operands are rounded. Its sum and what follows stay in f32.
// CHECK-LABEL: @f
// CHECK:       migraphx.convert %x : <8x8xf32, 8x1> to <8x8xbf16, 8x1>
// CHECK:       %[[DOT:.*]] = migraphx.dot {{.*}} : <8x8xbf16, 8x1>, <8x8xbf16, 8x1> -> <8x8xf32, 8x1>
// CHECK-NEXT:  migraphx.add %[[DOT]], %x
func.func @f(%x: !migraphx.shaped<8x8xf32, 8x1>) -> !migraphx.shaped<8x8xf32, 8x1> {
  %0 = migraphx.dot %x, %x : <8x8xf32, 8x1>, <8x8xf32, 8x1> -> <8x8xf32, 8x1>
  %1 = migraphx.add %0, %x : <8x8xf32, 8x1>, <8x8xf32, 8x1> -> <8x8xf32, 8x1>
  return %1 : !migraphx.shaped<8x8xf32, 8x1>
}
