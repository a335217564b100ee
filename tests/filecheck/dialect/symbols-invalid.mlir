// RUN: mixr-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: error: migraphx.add cannot broadcast [n]xf32 and [m]xf32
func.func @f(%a: !migraphx.shaped<[n]xf32, 1>, %b: !migraphx.shaped<[m]xf32, 1>) {
  // expected-error @+1
  %0 = migraphx.add %a, %b : <[n]xf32, 1>, <[m]xf32, 1> -> <[n]xf32, 1>
  return
}

// -----

// CHECK: error: migraphx.dim uses the symbol 'm', which is in the shape of no argument
func.func @f(%a: !migraphx.shaped<[n]xf32, 1>) {
  // expected-error @+1
  %0 = migraphx.dim {size = #migraphx.size<n + m>} : <1xi64, 1>
  return
}

// -----

// CHECK: error: func.func has both 'n' and 'n?'
// expected-error @+1
func.func @f(%a: !migraphx.shaped<[n]xf32, 1>, %b: !migraphx.shaped<[n?]xf32, 1>) {
  return
}

// -----

// CHECK: error: func.func cannot work out 'm' and 'n' from its arguments' lengths
// expected-error @+1
func.func @f(%a: !migraphx.shaped<[n*m]x[n + m]xf32, [n + m]x1>) {
  return
}

// -----

// CHECK: error: func.func has a range for 'm', but its symbols are: n
// expected-error @+1
func.func @f(%a: !migraphx.shaped<[n]xf32, 1>) attributes {mixr.dims = {m = [1, 8]}} {
  return
}

// -----

// CHECK: error: func.func needs [least, typical] or [least, typical, greatest] for 'n'
// expected-error @+1
func.func @f(%a: !migraphx.shaped<[n]xf32, 1>) attributes {mixr.dims = {n = [1, 80, 64]}} {
  return
}

// -----

// CHECK: error: func.func requires [-n] to be at least 0, which it never is
// expected-error @+1
func.func @f(%a: !migraphx.shaped<[n]xf32, 1>) attributes {mixr.requires = [#migraphx.size<-n>]} {
  return
}

// -----

// CHECK: error: migraphx.slice cannot take [0, [n + 1]) from axis 0 of [n]xf32
func.func @f(%a: !migraphx.shaped<[n]xf32, 1>) {
  // expected-error @+1
  %0 = migraphx.slice %a {axes = [0], starts = [0], ends = [#migraphx.size<n + 1>]} : <[n]xf32, 1> -> <[n + 1]xf32, 1>
  return
}

// -----

// CHECK: error: migraphx.multibroadcast has a `?` in its result that follows from no argument
func.func @f(%a: !migraphx.shaped<1x4xf32, 4x1>) {
  // expected-error @+1
  %0 = migraphx.multibroadcast %a : <1x4xf32, 4x1> -> <?x4xf32, 0x1>
  return
}

// -----

// CHECK: error: kernel.load is out of bounds: at every point it reaches element 1 of {{.*}}, where n = 1
func.func @f(%a: !migraphx.shaped<[n]xf32, 1>) {
  %x = host.buffer %a : !migraphx.shaped<[n]xf32, 1> -> memref<?xf32, #migraphx.size<n>>
  %y = host.alloc -> memref<?xf32, #migraphx.size<n>>
  kernel.map_reduce rows(i: [n]) {
    // expected-error @+1
    %0 = kernel.load %x[i + 1] : memref<?xf32, #migraphx.size<n>>
    kernel.store %0, %y[i] : memref<?xf32, #migraphx.size<n>>
  }
  return
}

// -----

// The rows overlap only where they are longer than 8.
// CHECK: error: kernel.store overlaps: element 8 is written {{.*}}, where n = 128
func.func @f(%a: !migraphx.shaped<[n]xf32, 1>) {
  %x = host.buffer %a : !migraphx.shaped<[n]xf32, 1> -> memref<?xf32, #migraphx.size<n>>
  %y = host.alloc -> memref<?xf32, #migraphx.size<n + 8>>
  kernel.map_reduce rows(i: 2, j: [n]) {
    %0 = kernel.load %x[j] : memref<?xf32, #migraphx.size<n>>
    // expected-error @+1
    kernel.store %0, %y[8*i + j] : memref<?xf32, #migraphx.size<n + 8>>
  }
  return
}

// -----

// CHECK: error: kernel.map_reduce is not valid where n = 1: an axis of length [n - 2] would have -1 elements
func.func @f(%a: !migraphx.shaped<[n]xf32, 1>) {
  %x = host.buffer %a : !migraphx.shaped<[n]xf32, 1> -> memref<?xf32, #migraphx.size<n>>
  %y = host.alloc -> memref<?xf32, #migraphx.size<n>>
  // expected-error @+1
  kernel.map_reduce rows(i: [nonempty(n - 2)]) {
    %0 = kernel.load %x[i] : memref<?xf32, #migraphx.size<n>>
    kernel.store %0, %y[i] : memref<?xf32, #migraphx.size<n>>
  }
  return
}
