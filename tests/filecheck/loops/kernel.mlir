// RUN: mixr-opt %s --split-input-file -p lower-to-loops | filecheck %s

// A resample kernel has only tables, and its nest reads them.
func.func @linear(%line: !migraphx.shaped<2xf32, 1>) -> !migraphx.shaped<4xf32, 1> {
  %line_buffer = host.buffer %line : !migraphx.shaped<2xf32, 1> -> memref<2xf32>
  %out = host.alloc -> memref<4xf32>
  %first = host.constant {table, value = dense<[-1, 0, 0, 1]> : tensor<4xi32>} -> memref<4xi32>
  %weights = host.constant {table, value = dense<[
    [0.25, 0.75, 0.25, 0.75],
    [0.75, 0.25, 0.75, 0.25]]> : tensor<2x4xf32>} -> memref<8xf32>
  kernel.resample outputs(o: 4) sources(s: 2)
      taps(2 from %first by %weights : memref<4xi32>, memref<8xf32>) source {
    %line_1 = kernel.load %line_buffer[s] : memref<2xf32>
    kernel.yield %line_1 : f32
  } epilogue(%acc: f32) {
    kernel.store %acc, %out[o] : memref<4xf32>
  }
  %0 = host.result %out : memref<4xf32> -> !migraphx.shaped<4xf32, 1>
  func.return %0 : !migraphx.shaped<4xf32, 1>
}

// CHECK:      memref.global "private" constant @first : memref<4xi32> = dense<[-1, 0, 0, 1]>
// CHECK-NEXT: memref.global "private" constant @weights : memref<2x4xf32> = dense<{{\[\[}}2.500000e-01, 7.500000e-01, 2.500000e-01, 7.500000e-01], [7.500000e-01, 2.500000e-01, 7.500000e-01, 2.500000e-01]]>
// CHECK-NEXT: func.func @linear(%line: memref<2xf32>, %output0: memref<4xf32>) attributes {mixr.results = 1 : i64} {
// CHECK-NEXT:   %c0 = arith.constant 0 : index
// CHECK-NEXT:   %c1 = arith.constant 1 : index
// CHECK-NEXT:   %c2 = arith.constant 2 : index
// CHECK-NEXT:   %c4 = arith.constant 4 : index
// CHECK-NEXT:   %c0_f32 = arith.constant 0.000000e+00 : f32
// CHECK-NEXT:   %first = memref.get_global @first : memref<4xi32>
// CHECK-NEXT:   %weights = memref.get_global @weights : memref<2x4xf32>
// CHECK-NEXT:   scf.for %ox = %c0 to %c4 step %c1 {
// CHECK-NEXT:     %first_elem = memref.load %first[%ox] : memref<4xi32>
// CHECK-NEXT:     %first_x = arith.index_cast %first_elem : i32 to index
// CHECK-NEXT:     %along_x = scf.for %tx = %c0 to %c2 step %c1 iter_args(%along_x_so_far = %c0_f32) -> (f32) {
// CHECK-NEXT:       %wx = memref.load %weights[%tx, %ox] : memref<2x4xf32>
// CHECK-NEXT:       %tap_x = arith.addi %first_x, %tx : index
// CHECK-NEXT:       %tap_x_nonneg = arith.maxsi %tap_x, %c0 : index
// CHECK-NEXT:       %ix = arith.minsi %tap_x_nonneg, %c1 : index
// CHECK-NEXT:       %line_elem = memref.load %line[%ix] : memref<2xf32>
// CHECK-NEXT:       %product = arith.mulf %wx, %line_elem : f32
// CHECK-NEXT:       %along_x_next = arith.addf %along_x_so_far, %product : f32
// CHECK-NEXT:       scf.yield %along_x_next : f32
// CHECK-NEXT:     }
// CHECK-NEXT:     memref.store %along_x, %output0[%ox] : memref<4xf32>
// CHECK-NEXT:   }
// CHECK-NEXT:   func.return
// CHECK-NEXT: }

// -----

// The flat buffer between two kernels gets the shape in which the first one writes it.
func.func @column_maxima(%a: !migraphx.shaped<3x5xf32, 5x1>, %b: !migraphx.shaped<5x2xf32, 2x1>) -> !migraphx.shaped<1x2xf32, 2x1> {
  %a_buffer = host.buffer %a : !migraphx.shaped<3x5xf32, 5x1> -> memref<15xf32>
  %b_buffer = host.buffer %b : !migraphx.shaped<5x2xf32, 2x1> -> memref<10xf32>
  %c_buffer = host.alloc -> memref<6xf32>
  kernel.contract m(m: 3) n(n: 2) k(k: 5) lhs {
    %a_1 = kernel.load %a_buffer[5*m + k] : memref<15xf32>
    kernel.yield %a_1 : f32
  } rhs {
    %b_1 = kernel.load %b_buffer[2*k + n] : memref<10xf32>
    kernel.yield %b_1 : f32
  } epilogue(%acc: f32) {
    kernel.store %acc, %c_buffer[2*m + n] : memref<6xf32>
  }
  %out = host.alloc -> memref<2xf32>
  kernel.map_reduce rows(i: 2) reduced(r: 3) {
    %c = kernel.load %c_buffer[2*r + i] : memref<6xf32>
    %row_max = kernel.reduce maximumf %c over(r) : f32
    kernel.store %row_max, %out[i] : memref<2xf32>
  }
  %0 = host.result %out : memref<2xf32> -> !migraphx.shaped<1x2xf32, 2x1>
  func.return %0 : !migraphx.shaped<1x2xf32, 2x1>
}

// CHECK:      func.func @column_maxima(%a: memref<3x5xf32>, %b: memref<5x2xf32>, %output0: memref<1x2xf32>) attributes {mixr.results = 1 : i64} {
// CHECK-NEXT:   %c0 = arith.constant 0 : index
// CHECK-NEXT:   %c1 = arith.constant 1 : index
// CHECK-NEXT:   %c2 = arith.constant 2 : index
// CHECK-NEXT:   %c3 = arith.constant 3 : index
// CHECK-NEXT:   %c5 = arith.constant 5 : index
// CHECK-NEXT:   %minus_inf_f32 = arith.constant 0xff800000 : f32
// CHECK-NEXT:   %c0_f32 = arith.constant 0.000000e+00 : f32
// CHECK-NEXT:   %c = memref.alloc() : memref<3x2xf32>
// CHECK-NEXT:   scf.for %m = %c0 to %c3 step %c1 {
// CHECK-NEXT:     scf.for %n = %c0 to %c2 step %c1 {
// CHECK-NEXT:       %acc = scf.for %k = %c0 to %c5 step %c1 iter_args(%acc_so_far = %c0_f32) -> (f32) {
// CHECK-NEXT:         %a_elem = memref.load %a[%m, %k] : memref<3x5xf32>
// CHECK-NEXT:         %b_elem = memref.load %b[%k, %n] : memref<5x2xf32>
// CHECK-NEXT:         %product = arith.mulf %a_elem, %b_elem : f32
// CHECK-NEXT:         %acc_next = arith.addf %acc_so_far, %product : f32
// CHECK-NEXT:         scf.yield %acc_next : f32
// CHECK-NEXT:       }
// CHECK-NEXT:       memref.store %acc, %c[%m, %n] : memref<3x2xf32>
// CHECK-NEXT:     }
// CHECK-NEXT:   }
// CHECK-NEXT:   scf.for %i = %c0 to %c2 step %c1 {
// CHECK-NEXT:     %max = scf.for %r = %c0 to %c3 step %c1 iter_args(%max_so_far = %minus_inf_f32) -> (f32) {
// CHECK-NEXT:       %c_elem = memref.load %c[%r, %i] : memref<3x2xf32>
// CHECK-NEXT:       %max_next = arith.maximumf %max_so_far, %c_elem : f32
// CHECK-NEXT:       scf.yield %max_next : f32
// CHECK-NEXT:     }
// CHECK-NEXT:     memref.store %max, %output0[%c0, %i] : memref<1x2xf32>
// CHECK-NEXT:   }
// CHECK-NEXT:   memref.dealloc %c : memref<3x2xf32>
// CHECK-NEXT:   func.return
// CHECK-NEXT: }
