// RUN: mixr-opt %s | filecheck %s
// RUN: mixr-opt %s --mlir-print-op-generic | filecheck %s --check-prefix=GENERIC
// RUN: mixr-opt %s --mlir-print-op-generic | mixr-opt | filecheck %s

// Groups may come in any order, and an index is multiplied out. Names and attributes are kept.
func.func @spellings(%x: memref<64xf32>, %y: memref<8xf32>) {
  kernel.map_reduce reduced(r: 4) columns() rows(row: 8) attributes {perf_config = "any"} {
    %0 = kernel.load %x[4*(row - 1) + r mod 2 + row] if 0 <= row - 1 < 7 and 0 <= r < 3 {note} : memref<64xf32>
    %1 = kernel.reduce minimumf %0 over(r) : f32
    %2 = kernel.within true
    %3 = kernel.index -(row floordiv 2) * 3 : i64
    kernel.store %1, %y[7 - row] : memref<8xf32>
    kernel.yield
  }
  return
}

// CHECK-LABEL: @spellings
// CHECK-NEXT:  kernel.map_reduce rows(row: 8) reduced(r: 4) attributes {perf_config = "any"} {
// CHECK-NEXT:    %0 = kernel.load %x[5*row + (r mod 2) - 4] if 0 <= row - 1 < 7 and 0 <= r < 3 {note} : memref<64xf32>
// CHECK-NEXT:    %1 = kernel.reduce minimumf %0 over(r) : f32
// CHECK-NEXT:    %2 = kernel.within true
// CHECK-NEXT:    %3 = kernel.index -3*(row floordiv 2) : i64
// CHECK-NEXT:    kernel.store %1, %y[-row + 7] : memref<8xf32>
// CHECK-NEXT:  }

// GENERIC:      "kernel.map_reduce"() <{reduced = [#kernel.axis<r: 4>], columns = [], rows = [#kernel.axis<row: 8>]}>
// GENERIC-NEXT:   <{offset = #kernel.expr<5*row + (r mod 2) - 4>, predicate = [#kernel.in_range<row - 1, 7>, #kernel.in_range<r, 3>]}>
// GENERIC-NEXT:   <{combiner = #kernel<combiner minimumf>, over = [#kernel.axis_name<r>]}>

// A table is listed in the fewest digits that give its bits back.
func.func @table() {
  %0 = host.constant {table, value = dense<[[0.1, -0.0], [1.0e-20, 0x3EAAAAAB]]> : tensor<2x2xf32>} -> memref<4xf32>
  return
}

// CHECK-LABEL: @table
// CHECK-NEXT:  host.constant {table, value = dense<[
// CHECK-NEXT:    [0.1, -0.0],
// CHECK-NEXT:    [1.0e-20, 0.33333334]]> : tensor<2x2xf32>} -> memref<4xf32>

// Release e213fc6 printed this. Its axes keep the names that it gave them.
func.func @released(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.contract {accumulator = f32, batch = [], columns = [], depth = [3], guards = ["0 <= d0 + d1 < 8"], rows = [8]} lhs {
    %0 = kernel.load %x {at = "2*((d0 + d1) // 2) + (d1 % 2)", guards = ["0 <= d0 + d1 < 8"]} : memref<8xf32> -> f32
    kernel.yield %0 : f32
  } rhs {
    %1 = "kernel.load"(%x) <{at = "-1*d1 + 2"}> : (memref<8xf32>) -> f32
    kernel.yield %1 : f32
  } epilogue {
  ^bb0(%total: f32):
    kernel.store %total, %y {at = "d0"} : f32, memref<8xf32>
    kernel.yield ()
  }
  return
}

// CHECK-LABEL: @released
// CHECK-NEXT:  kernel.contract m(d0: 8) k(d1: 3) if 0 <= d0 + d1 < 8 lhs {
// CHECK-NEXT:    %0 = kernel.load %x[2*((d0 + d1) floordiv 2) + (d1 mod 2)] if 0 <= d0 + d1 < 8 : memref<8xf32>
// CHECK-NEXT:    kernel.yield %0 : f32
// CHECK-NEXT:  } rhs {
// CHECK-NEXT:    %1 = kernel.load %x[-d1 + 2] : memref<8xf32>
// CHECK-NEXT:    kernel.yield %1 : f32
// CHECK-NEXT:  } epilogue(%total: f32) {
// CHECK-NEXT:    kernel.store %total, %y[d0] : memref<8xf32>
// CHECK-NEXT:  }
