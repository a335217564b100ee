// RUN: mixr-opt %s -p 'lower-precision{to=bf16 keep=named}' | filecheck %s

// Positions and the named result stay in f32, and say why. The product after them is rounded.
// CHECK-LABEL: @f
// CHECK:       %first = migraphx.dot {{.*}} {mixr.keep = "it is fed by the integer input 'positions'"} : <8x8xf32
// CHECK-NEXT:  %named = migraphx.dot {{.*}} {mixr.keep = "it was named to be kept"} : <8x8xf32
// CHECK:       %last = migraphx.dot {{.*}} : <8x8xbf16, 8x1>, <8x8xbf16, 8x1> -> <8x8xf32, 8x1>
func.func @f(%positions: !migraphx.shaped<8x8xi32, 8x1>, %w: !migraphx.shaped<8x8xf32, 8x1>) -> !migraphx.shaped<8x8xf32, 8x1> {
  %p = migraphx.convert %positions : <8x8xi32, 8x1> to <8x8xf32, 8x1>
  %first = migraphx.dot %p, %w : <8x8xf32, 8x1>, <8x8xf32, 8x1> -> <8x8xf32, 8x1>
  %named = migraphx.dot %first, %w : <8x8xf32, 8x1>, <8x8xf32, 8x1> -> <8x8xf32, 8x1>
  %last = migraphx.dot %named, %w : <8x8xf32, 8x1>, <8x8xf32, 8x1> -> <8x8xf32, 8x1>
  return %last : !migraphx.shaped<8x8xf32, 8x1>
}
