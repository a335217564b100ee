// RUN: mixr-opt %s -p 'split-reductions{parts=4}' | filecheck %s

// Five aligned parts leave fewer terms over than four, and the finishing kernel takes those itself.
func.func @a_total(%x: memref<1003xf32>, %y: memref<1xf32>) {
  kernel.map_reduce reduced(r: 1003) {
    %e = kernel.load %x[r] : memref<1003xf32>
    %sum = kernel.reduce addf %e over(r) : f32
    kernel.store %sum, %y[0] : memref<1xf32>
  }
  return
}

// CHECK-LABEL: @a_total(
// CHECK-NEXT:  %workspace = host.alloc {internal} -> memref<5xf32>
// CHECK-NEXT:  kernel.map_reduce rows(i: 5) reduced(r: 200) {
// CHECK-NEXT:    %x_1 = kernel.load %x[200*i + r] : memref<1003xf32>
// CHECK-NEXT:    %row_sum = kernel.reduce addf %x_1 over(r) : f32
// CHECK-NEXT:    kernel.store %row_sum, %workspace[i] : memref<5xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  kernel.map_reduce reduced(r0: 5, r1: 3) {
// CHECK-NEXT:    %workspace_1 = kernel.load %workspace[r0] : memref<5xf32>
// CHECK-NEXT:    %row_sum_1 = kernel.reduce addf %workspace_1 over(r0) : f32
// CHECK-NEXT:    %x_2 = kernel.load %x[r1 + 1000] : memref<1003xf32>
// CHECK-NEXT:    %row_sum_2 = kernel.reduce addf %x_2 over(r1) : f32
// CHECK-NEXT:    %sum = arith.addf %row_sum_1, %row_sum_2 : f32
// CHECK-NEXT:    kernel.store %sum, %y[0] : memref<1xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  func.return

// Groups of 10 channels, channels last. The first kernel has each channel for a row, so it reads whole
// lines, and takes the variance about each part's own mean. The second corrects that.
func.func @a_group_norm(%x: memref<20480xf32>, %y: memref<20480xf32>) {
  kernel.map_reduce rows(g: 4) columns(p: 512, c: 10) reduced(r: 5120) {
    %e = kernel.load %x[40*(r mod 512) + 10*g + (r floordiv 512)] : memref<20480xf32>
    %sum = kernel.reduce addf %e over(r) : f32
    %count = arith.constant 5120.0 : f32
    %mean = arith.divf %sum, %count : f32
    %centred = arith.subf %e, %mean : f32
    %square = arith.mulf %centred, %centred : f32
    %squares = kernel.reduce addf %square over(r) : f32
    %inverse = math.rsqrt %squares : f32
    %own = kernel.load %x[40*p + 10*g + c] : memref<20480xf32>
    %shifted = arith.subf %own, %mean : f32
    %result = arith.mulf %shifted, %inverse : f32
    kernel.store %result, %y[40*p + 10*g + c] : memref<20480xf32>
  }
  return
}

// CHECK-LABEL: @a_group_norm(
// CHECK-NEXT:  %workspace = host.alloc {internal} -> memref<160xf32>
// CHECK-NEXT:  %workspace_1 = host.alloc {internal} -> memref<160xf32>
// CHECK-NEXT:  %workspace_2 = host.alloc {internal} -> memref<40xf32>
// CHECK-NEXT:  %workspace_3 = host.alloc {internal} -> memref<40xf32>
// CHECK-NEXT:  kernel.map_reduce rows(i0: 4, i1: 40) reduced(r: 128) {
// CHECK-NEXT:    %x_1 = kernel.load %x[5120*i0 + 40*r + i1] : memref<20480xf32>
// CHECK-NEXT:    %row_sum = kernel.reduce addf %x_1 over(r) : f32
// CHECK-NEXT:    %constant = arith.constant 1.280000e+02 : f32
// CHECK-NEXT:    %quotient = arith.divf %row_sum, %constant : f32
// CHECK-NEXT:    %difference = arith.subf %x_1, %quotient : f32
// CHECK-NEXT:    %product = arith.mulf %difference, %difference : f32
// CHECK-NEXT:    %row_sum_1 = kernel.reduce addf %product over(r) : f32
// CHECK-NEXT:    kernel.store %row_sum, %workspace[40*i0 + i1] : memref<160xf32>
// CHECK-NEXT:    kernel.store %row_sum_1, %workspace_1[40*i0 + i1] : memref<160xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  kernel.map_reduce rows(i: 4) columns(j: 10) reduced(r0: 10, r1: 4) {
// CHECK-NEXT:    %workspace_4 = kernel.load %workspace[40*r1 + 10*i + r0] : memref<160xf32>
// CHECK-NEXT:    %row_sum_2 = kernel.reduce addf %workspace_4 over(r0, r1) : f32
// CHECK-NEXT:    %constant_1 = arith.constant 5.120000e+03 : f32
// CHECK-NEXT:    %quotient_1 = arith.divf %row_sum_2, %constant_1 : f32
// CHECK-NEXT:    %workspace_5 = kernel.load %workspace_1[40*r1 + 10*i + r0] : memref<160xf32>
// CHECK-NEXT:    %constant_2 = arith.constant 1.280000e+02 : f32
// CHECK-NEXT:    %quotient_2 = arith.divf %workspace_4, %constant_2 : f32
// CHECK-NEXT:    %difference_1 = arith.subf %quotient_2, %quotient_1 : f32
// CHECK-NEXT:    %product_1 = arith.mulf %difference_1, %difference_1 : f32
// CHECK-NEXT:    %product_2 = arith.mulf %product_1, %constant_2 : f32
// CHECK-NEXT:    %sum = arith.addf %workspace_5, %product_2 : f32
// CHECK-NEXT:    %row_sum_3 = kernel.reduce addf %sum over(r0, r1) : f32
// CHECK-NEXT:    %rsqrt = math.rsqrt %row_sum_3 : f32
// CHECK-NEXT:    kernel.store %quotient_1, %workspace_2[10*i + j] : memref<40xf32>
// CHECK-NEXT:    kernel.store %rsqrt, %workspace_3[10*i + j] : memref<40xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  kernel.map_reduce rows(i0: 512, i1: 40) {
// CHECK-NEXT:    %x_2 = kernel.load %x[40*i0 + i1] : memref<20480xf32>
// CHECK-NEXT:    %workspace_6 = kernel.load %workspace_2[i1] : memref<40xf32>
// CHECK-NEXT:    %difference_2 = arith.subf %x_2, %workspace_6 : f32
// CHECK-NEXT:    %workspace_7 = kernel.load %workspace_3[i1] : memref<40xf32>
// CHECK-NEXT:    %product_3 = arith.mulf %difference_2, %workspace_7 : f32
// CHECK-NEXT:    kernel.store %product_3, %y[40*i0 + i1] : memref<20480xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  func.return

// The epilogue moves to the finishing kernel.
func.func @split_k(%a: memref<4096xf16>, %b: memref<8192xf16>, %c: memref<512xf16>) {
  kernel.contract m(i: 16) n(j: 32) k(r: 256) lhs {
    %x = kernel.load %a[256*i + r] : memref<4096xf16>
    kernel.yield %x : f16
  } rhs {
    %y = kernel.load %b[32*r + j] : memref<8192xf16>
    kernel.yield %y : f16
  } epilogue(%acc: f32) {
    %narrow = arith.truncf %acc : f32 to f16
    kernel.store %narrow, %c[32*i + j] : memref<512xf16>
  }
  return
}

// CHECK-LABEL: @split_k(
// CHECK-NEXT:  %workspace = host.alloc {internal} -> memref<2048xf32>
// CHECK-NEXT:  kernel.contract batch(b: 4) m(m: 16) n(n: 32) k(k: 64) lhs {
// CHECK-NEXT:    %a_1 = kernel.load %a[256*m + 64*b + k] : memref<4096xf16>
// CHECK-NEXT:    kernel.yield %a_1 : f16
// CHECK-NEXT:  } rhs {
// CHECK-NEXT:    %b_1 = kernel.load %b[2048*b + 32*k + n] : memref<8192xf16>
// CHECK-NEXT:    kernel.yield %b_1 : f16
// CHECK-NEXT:  } epilogue(%acc: f32) {
// CHECK-NEXT:    kernel.store %acc, %workspace[512*b + 32*m + n] : memref<2048xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  kernel.map_reduce rows(i0: 16, i1: 32) reduced(r: 4) {
// CHECK-NEXT:    %workspace_1 = kernel.load %workspace[512*r + 32*i0 + i1] : memref<2048xf32>
// CHECK-NEXT:    %row_sum = kernel.reduce addf %workspace_1 over(r) : f32
// CHECK-NEXT:    %narrow = arith.truncf %row_sum : f32 to f16
// CHECK-NEXT:    kernel.store %narrow, %c[32*i0 + i1] : memref<512xf16>
// CHECK-NEXT:  }
// CHECK-NEXT:  func.return

func.func @a_short_row_stays(%x: memref<800xf32>, %y: memref<100xf32>) {
  kernel.map_reduce rows(i: 100) reduced(r: 8) {
    %e = kernel.load %x[8*i + r] : memref<800xf32>
    %sum = kernel.reduce addf %e over(r) : f32
    kernel.store %sum, %y[i] : memref<100xf32>
  }
  return
}

// CHECK-LABEL: @a_short_row_stays(
// CHECK-NEXT:  kernel.map_reduce rows(i: 100) reduced(r: 8) {
