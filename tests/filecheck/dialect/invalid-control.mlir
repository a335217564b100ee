// RUN: mixr-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: error: control.read_sizes needs 2 elements of i64, but has 1xi64
func.func @f(%count: !migraphx.shaped<1xi64, 1>) {
  // expected-error @+1
  control.read_sizes %count {sizes = [#migraphx.size<a?>, #migraphx.size<b?>]} : !migraphx.shaped<1xi64, 1>
  return
}

// -----

// CHECK: error: control.if needs one byte to test, not 1xf32
func.func @f(%x: !migraphx.shaped<1xf32, 1>) {
  // expected-error @+1
  control.if %x then { control.yield () } otherwise { control.yield () } : !migraphx.shaped<1xf32, 1>
  return
}

// -----

// CHECK: error: control.loop needs trips, or must be conditional
func.func @f() {
  // expected-error @+1
  control.loop () {states = 0} body { control.yield () }
  return
}

// -----

// CHECK: error: control.loop cannot take 9 slices of 8xf32 from an operand
func.func @f(%rows: !migraphx.shaped<3x8xf32, 8x1>) {
  // expected-error @+1
  control.loop %rows {states = 0, trips = 9} body {
  ^bb0(%row: !migraphx.shaped<8xf32, 1>):
    control.yield ()
  } : !migraphx.shaped<3x8xf32, 8x1>
  return
}
