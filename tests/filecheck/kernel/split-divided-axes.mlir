// RUN: mixr-opt %s --split-divided-axes | filecheck %s

// This reads a 4x3 matrix by columns.
func.func @a_transpose_of_a_flat_axis(%in: memref<12xf32>, %out: memref<12xf32>) {
  kernel.map_reduce rows(t: 12) {
    %x = kernel.load %in[3*(t mod 4) + t floordiv 4] : memref<12xf32>
    kernel.store %x, %out[t] : memref<12xf32>
  }
  return
}

// CHECK-LABEL: @a_transpose_of_a_flat_axis(
// CHECK:       kernel.map_reduce rows(i0: 3, i1: 4) {
// CHECK-NEXT:    %in_1 = kernel.load %in[3*i1 + i0] : memref<12xf32>
// CHECK-NEXT:    kernel.store %in_1, %out[4*i0 + i1] : memref<12xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  func.return

// No split of 10 removes a division by 4, so the op stays as it is.
func.func @a_divisor_that_leaves_a_tail(%in: memref<3xf32>, %out: memref<10xf32>) {
  kernel.map_reduce rows(t: 10) {
    %x = kernel.load %in[t floordiv 4] : memref<3xf32>
    kernel.store %x, %out[t] : memref<10xf32>
  }
  return
}

// CHECK-LABEL: @a_divisor_that_leaves_a_tail(
// CHECK:       kernel.map_reduce rows(t: 10) {
// CHECK-NEXT:    %x = kernel.load %in[t floordiv 4] : memref<3xf32>
// CHECK-NEXT:    kernel.store %x, %out[t] : memref<10xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  func.return
