// RUN: mixr-opt %s -p 'fuse,schedule{target=cpu},plan-memory' | filecheck %s

// The first and the third intermediate are never live at once. The result is not in the arena.
// CHECK-LABEL: func.func @chain(
// CHECK:       host.alloc {offset = 0}
// CHECK:       host.alloc {offset = 1048576}
// CHECK:       host.alloc {offset = 0}
// CHECK:       host.alloc ->
func.func @chain(%x: !migraphx.shaped<512x512xf32, 512x1>) -> !migraphx.shaped<512x512xf32, 512x1> {
  %0 = migraphx.dot %x, %x : <512x512xf32, 512x1>, <512x512xf32, 512x1> -> <512x512xf32, 512x1>
  %1 = migraphx.dot %0, %x : <512x512xf32, 512x1>, <512x512xf32, 512x1> -> <512x512xf32, 512x1>
  %2 = migraphx.dot %1, %x : <512x512xf32, 512x1>, <512x512xf32, 512x1> -> <512x512xf32, 512x1>
  %3 = migraphx.dot %2, %x : <512x512xf32, 512x1>, <512x512xf32, 512x1> -> <512x512xf32, 512x1>
  return %3 : !migraphx.shaped<512x512xf32, 512x1>
}
