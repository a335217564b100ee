// RUN: mixr-opt %s --small-gemm-to-reduce | filecheck %s

// Each element of the matrix is used once, so tiles would gain nothing.
func.func @a_matrix_times_a_vector(%a: memref<3200xf32>, %b: memref<32xf32>, %c: memref<100xf32>) {
  kernel.contract m(i: 100) k(r: 32) lhs {
    %x = kernel.load %a[32*i + r] : memref<3200xf32>
    kernel.yield %x : f32
  } rhs {
    %y = kernel.load %b[r] : memref<32xf32>
    kernel.yield %y : f32
  } epilogue(%acc: f32) {
    kernel.store %acc, %c[i] : memref<100xf32>
  }
  return
}

// CHECK-LABEL: @a_matrix_times_a_vector(
// CHECK:       kernel.map_reduce rows(i: 100) reduced(r: 32) {
// CHECK-NEXT:    %a_1 = kernel.load %a[32*i + r] : memref<3200xf32>
// CHECK-NEXT:    %b_1 = kernel.load %b[r] : memref<32xf32>
// CHECK-NEXT:    %product = arith.mulf %a_1, %b_1 : f32
// CHECK-NEXT:    %row_sum = kernel.reduce addf %product over(r) : f32
// CHECK-NEXT:    kernel.store %row_sum, %c[i] : memref<100xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  func.return

// The select keeps an infinite weight from meeting the padding, which would give NaN.
func.func @padding_is_no_term(%a: memref<8xf32>, %b: memref<3xf32>, %c: memref<8xf32>) {
  kernel.contract m(i: 8) k(r: 3) if 0 <= i + r - 1 < 8 lhs {
    %x = kernel.load %a[i + r - 1] if 0 <= i + r - 1 < 8 : memref<8xf32>
    kernel.yield %x : f32
  } rhs {
    %y = kernel.load %b[r] : memref<3xf32>
    kernel.yield %y : f32
  } epilogue(%acc: f32) {
    kernel.store %acc, %c[i] : memref<8xf32>
  }
  return
}

// CHECK-LABEL: @padding_is_no_term(
// CHECK:       kernel.map_reduce rows(i: 8) reduced(r: 3) {
// CHECK-NEXT:    %a_1 = kernel.load %a[i + r - 1] if 0 <= i + r - 1 < 8 : memref<8xf32>
// CHECK-NEXT:    %inside = kernel.within 0 <= i + r - 1 < 8
// CHECK-NEXT:    %b_1 = kernel.load %b[r] : memref<3xf32>
// CHECK-NEXT:    %constant = arith.constant 0.000000e+00 : f32
// CHECK-NEXT:    %selected = arith.select %inside, %b_1, %constant : f32
// CHECK-NEXT:    %product = arith.mulf %a_1, %selected : f32
// CHECK-NEXT:    %row_sum = kernel.reduce addf %product over(r) : f32
// CHECK-NEXT:    kernel.store %row_sum, %c[i] : memref<8xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  func.return

func.func @a_square_gemm_stays(%a: memref<4096xf32>, %b: memref<4096xf32>, %c: memref<4096xf32>) {
  kernel.contract m(i: 64) n(j: 64) k(r: 64) lhs {
    %x = kernel.load %a[64*i + r] : memref<4096xf32>
    kernel.yield %x : f32
  } rhs {
    %y = kernel.load %b[64*r + j] : memref<4096xf32>
    kernel.yield %y : f32
  } epilogue(%acc: f32) {
    kernel.store %acc, %c[64*i + j] : memref<4096xf32>
  }
  return
}

// CHECK-LABEL: @a_square_gemm_stays(
// CHECK:       kernel.contract m(i: 64) n(j: 64) k(r: 64) lhs {
// CHECK-NEXT:    %x = kernel.load %a[64*i + r] : memref<4096xf32>
// CHECK-NEXT:    kernel.yield %x : f32
// CHECK-NEXT:  } rhs {
// CHECK-NEXT:    %y = kernel.load %b[64*r + j] : memref<4096xf32>
// CHECK-NEXT:    kernel.yield %y : f32
// CHECK-NEXT:  } epilogue(%acc: f32) {
// CHECK-NEXT:    kernel.store %acc, %c[64*i + j] : memref<4096xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  func.return
