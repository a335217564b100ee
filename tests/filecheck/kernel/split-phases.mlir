// RUN: mixr-opt %s --split-phases | filecheck %s

// Output o meets tap t only where o - t is even. Each phase b has two of the four taps.
func.func @a_stride_of_two(%a: memref<5xf32>, %b: memref<64xf32>, %c: memref<192xf32>) {
  kernel.contract m(o: 12) n(j: 16) k(t: 4) if 0 <= (o - t) mod 2 < 1 and 0 <= (o - t) floordiv 2 < 5 lhs {
    %x = kernel.load %a[(o - t) floordiv 2] if 0 <= (o - t) mod 2 < 1 and 0 <= (o - t) floordiv 2 < 5 : memref<5xf32>
    kernel.yield %x : f32
  } rhs {
    %y = kernel.load %b[16*t + j] : memref<64xf32>
    kernel.yield %y : f32
  } epilogue(%acc: f32) {
    kernel.store %acc, %c[16*o + j] : memref<192xf32>
  }
  return
}

// CHECK-LABEL: @a_stride_of_two(
// CHECK:       kernel.contract batch(b: 2) m(m: 6) n(n: 16) k(k: 2) if 0 <= m - k < 5 lhs {
// CHECK-NEXT:    %a_1 = kernel.load %a[m - k] if 0 <= m - k < 5 : memref<5xf32>
// CHECK-NEXT:    kernel.yield %a_1 : f32
// CHECK-NEXT:  } rhs {
// CHECK-NEXT:    %b_1 = kernel.load %b[32*k + 16*b + n] : memref<64xf32>
// CHECK-NEXT:    kernel.yield %b_1 : f32
// CHECK-NEXT:  } epilogue(%acc: f32) {
// CHECK-NEXT:    kernel.store %acc, %c[32*m + 16*b + n] : memref<192xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  func.return

func.func @a_plain_convolution_stays(%a: memref<12xf32>, %b: memref<48xf32>, %c: memref<96xf32>) {
  kernel.contract m(o: 6) n(j: 16) k(t: 3) if 0 <= 2*o + t - 1 < 12 lhs {
    %x = kernel.load %a[2*o + t - 1] if 0 <= 2*o + t - 1 < 12 : memref<12xf32>
    kernel.yield %x : f32
  } rhs {
    %y = kernel.load %b[16*t + j] : memref<48xf32>
    kernel.yield %y : f32
  } epilogue(%acc: f32) {
    kernel.store %acc, %c[16*o + j] : memref<96xf32>
  }
  return
}

// CHECK-LABEL: @a_plain_convolution_stays(
// CHECK:       kernel.contract m(o: 6) n(j: 16) k(t: 3) if 0 <= 2*o + t - 1 < 12 lhs {
// CHECK-NEXT:    %x = kernel.load %a[2*o + t - 1] if 0 <= 2*o + t - 1 < 12 : memref<12xf32>
// CHECK-NEXT:    kernel.yield %x : f32
// CHECK-NEXT:  } rhs {
// CHECK-NEXT:    %y = kernel.load %b[16*t + j] : memref<48xf32>
// CHECK-NEXT:    kernel.yield %y : f32
// CHECK-NEXT:  } epilogue(%acc: f32) {
// CHECK-NEXT:    kernel.store %acc, %c[16*o + j] : memref<96xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  func.return
