// RUN: mixr-opt %s --keep-reference --keep-reference --fuse | filecheck %s

// There is one copy however often the pass runs, and later passes leave it alone.
// CHECK-LABEL: func.func @f(
// CHECK-SAME:  attributes {kernel, arch = "cpu", original_func = @f_reference}
// CHECK:       kernel.map_reduce
// CHECK-LABEL: func.func @f_reference(
// CHECK-SAME:  attributes {mixr.reference}
// CHECK-NEXT:  migraphx.relu
// CHECK-NOT:   func.func
func.func @f(%x: !migraphx.shaped<4xf32, 1>) -> !migraphx.shaped<4xf32, 1> attributes {kernel, arch = "cpu"} {
  %0 = migraphx.relu %x : <4xf32, 1> -> <4xf32, 1>
  return %0 : !migraphx.shaped<4xf32, 1>
}
