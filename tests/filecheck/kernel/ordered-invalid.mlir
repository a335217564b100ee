// RUN: mixr-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: error: migraphx.topk cannot take 9 of the 8 elements along axis 0
func.func @f(%x: !migraphx.shaped<8xf32, 1>) {
  // expected-error @+1
  %0 = migraphx.topk %x {axis = 0, k = 9} : <8xf32, 1> -> <9xf32, 1>
  return
}

// -----

// CHECK: error: migraphx.scatter_add needs updates that differ from 4x8xf32 only along axis 0, not 2x7xf32
func.func @f(%x: !migraphx.shaped<4x8xf32, 8x1>, %i: !migraphx.shaped<2x1xi64, 1x1>, %u: !migraphx.shaped<2x7xf32, 7x1>) {
  // expected-error @+1
  %0 = migraphx.scatter_add %x, %i, %u {axis = 0} : <4x8xf32, 8x1>, <2x1xi64, 1x1>, <2x7xf32, 7x1> -> <4x8xf32, 8x1>
  return
}

// -----

// CHECK: error: kernel.topk cannot take 9 of 8 candidates
func.func @f(%x: memref<8xf32>, %y: memref<16xf32>) {
  // expected-error @+1
  kernel.topk ranks(k: 9) candidates(c: 8) source {
    %0 = kernel.load %x[c] : memref<8xf32>
    kernel.yield %0 : f32
  } epilogue(%value: f32, %position: i32) {
    kernel.store %value, %y[k] : memref<16xf32>
  }
  return
}

// -----

// CHECK: error: kernel.topk can be unsigned only with integers, not with f32
func.func @f(%x: memref<8xf32>, %y: memref<16xf32>) {
  // expected-error @+1
  kernel.topk ranks(k: 2) candidates(c: 8) unsigned source {
    %0 = kernel.load %x[c] : memref<8xf32>
    kernel.yield %0 : f32
  } epilogue(%value: f32, %position: i32) {
    kernel.store %value, %y[k] : memref<16xf32>
  }
  return
}

// -----

// CHECK: error: kernel.topk gives its epilogue a %position of i32, not i64
func.func @f(%x: memref<8xf32>, %y: memref<16xf32>) {
  // expected-error @+1
  kernel.topk ranks(k: 2) candidates(c: 8) source {
    %0 = kernel.load %x[c] : memref<8xf32>
    kernel.yield %0 : f32
  } epilogue(%value: f32, %position: i64) {
    kernel.store %value, %y[k] : memref<16xf32>
  }
  return
}

// -----

// CHECK: error: kernel.scan combines floats in f32 or f64; extend this f16 first
func.func @f(%x: memref<8xf16>, %y: memref<16xf16>) {
  // expected-error @+1
  kernel.scan scanned(j: 8) by addf source {
    %0 = kernel.load %x[j] : memref<8xf16>
    kernel.yield %0 : f16
  } epilogue(%acc: f16) {
    kernel.store %acc, %y[j] : memref<16xf16>
  }
  return
}

// -----

// CHECK: error: kernel.scatter has a position that may be past its targets; clamp it by arith.minui with 7
func.func @f(%x: memref<8xi32>, %y: memref<16xi32>) {
  // expected-error @+1
  kernel.scatter targets(t: 8) updates(u: 8) initial {
    %0 = kernel.load %x[t] : memref<8xi32>
    kernel.yield %0 : i32
  } position {
    %0 = kernel.load %x[u] : memref<8xi32>
    kernel.yield %0 : i32
  } update {
    %0 = kernel.load %x[u] : memref<8xi32>
    kernel.yield %0 : i32
  } epilogue(%acc: i32) {
    kernel.store %acc, %y[t] : memref<16xi32>
  }
  return
}
