// RUN: not mixr-opt %s --verify-diagnostics 2>&1 >/dev/null | filecheck %s

// CHECK: unmet-expectations.mlir:7: error: an error was expected here
// CHECK: unmet-expectations.mlir:8:3: error: migraphx.softmax names axis 1
func.func @f(%x: !migraphx.shaped<4xf32, 1>) {
  // expected-error @+1
  %0 = migraphx.softmax %x {axis = 0} : <4xf32, 1> -> <4xf32, 1>
  %1 = migraphx.softmax %x {axis = 1} : <4xf32, 1> -> <4xf32, 1>
  return
}
