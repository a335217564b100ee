// RUN: mixr-opt %s --transpose-gemm | filecheck %s

// The offset of the store follows its axes, so the result is not transposed.
func.func @the_operands_swap(%a: memref<32xf32>, %b: memref<64xf32>, %c: memref<128xf32>) {
  kernel.contract m(i: 8) n(j: 16) k(r: 4) lhs {
    %x = kernel.load %a[4*i + r] : memref<32xf32>
    kernel.yield %x : f32
  } rhs {
    %y = kernel.load %b[16*r + j] : memref<64xf32>
    kernel.yield %y : f32
  } epilogue(%acc: f32) {
    kernel.store %acc, %c[16*i + j] : memref<128xf32>
  }
  return
}

// CHECK-LABEL: @the_operands_swap(
// CHECK:       kernel.contract m(m: 16) n(n: 8) k(k: 4) lhs {
// CHECK-NEXT:    %b_1 = kernel.load %b[16*k + m] : memref<64xf32>
// CHECK-NEXT:    kernel.yield %b_1 : f32
// CHECK-NEXT:  } rhs {
// CHECK-NEXT:    %a_1 = kernel.load %a[4*n + k] : memref<32xf32>
// CHECK-NEXT:    kernel.yield %a_1 : f32
// CHECK-NEXT:  } epilogue(%acc: f32) {
// CHECK-NEXT:    kernel.store %acc, %c[16*n + m] : memref<128xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  func.return

// This is no GEMM.
func.func @another_kernel_stays(%in: memref<4xf32>, %out: memref<4xf32>) {
  kernel.map_reduce rows(t: 4) {
    %x = kernel.load %in[t] : memref<4xf32>
    kernel.store %x, %out[t] : memref<4xf32>
  }
  return
}

// CHECK-LABEL: @another_kernel_stays(
// CHECK:       kernel.map_reduce rows(t: 4) {
// CHECK-NEXT:    %x = kernel.load %in[t] : memref<4xf32>
// CHECK-NEXT:    kernel.store %x, %out[t] : memref<4xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  func.return
