// RUN: mixr-opt %s -p 'fuse,schedule{target=avx2}' | filecheck %s --check-prefix=CPU
// RUN: mixr-opt %s -p 'fuse,schedule{target=sm_90a}' | filecheck %s --check-prefix=GPU
// ../update_checks.py writes the checks, and tests/e2e/test_lowered_ir.py runs these nests.

// The window is an index map, and the padding is its predicate. One filter has no reuse, so this is
// scheduled as a reduction. The pins ask for that, where a depthwise schedule would be the default.
func.func @convolution(%x: !migraphx.shaped<1x1x4x8xf32, 32x32x8x1>, %w: !migraphx.shaped<1x1x3x1xf32, 3x3x1x1>)
    -> !migraphx.shaped<1x1x4x8xf32, 32x32x8x1> {
  %0 = migraphx.convolution %x, %w {dilation = [1, 1], group = 1, padding = [1, 0, 1, 0], stride = [1, 1],
      perf_config = "v1:sm_90a:contract:tile_width=0 v1:avx2:contract:planar=0"}
      : <1x1x4x8xf32, 32x32x8x1>, <1x1x3x1xf32, 3x3x1x1> -> <1x1x4x8xf32, 32x32x8x1>
  return %0 : !migraphx.shaped<1x1x4x8xf32, 32x32x8x1>
}

// Tap r of row i reads the row i + r - 1, if that is below 4 as an unsigned number.
// CPU:      func.func private @convolution_contract(%[[arg:.*]]: memref<32xf32>, %[[arg_1:.*]]: memref<3xf32>, %[[arg_2:.*]]: memref<32xf32>) attributes {mixr.target = "avx2", simt.threads = 1 : i64, simt.scratch_bytes = 0 : i64{{.*}}
// CPU-NEXT:   %[[c4_i64:.*]] = arith.constant 4 : i64
// CPU-NEXT:   %[[c0_i64:.*]] = arith.constant 0 : i64
// CPU-NEXT:   %[[constant:.*]] = arith.constant 0.000000e+00 : f32
// CPU-NEXT:   %[[c3_i64:.*]] = arith.constant 3 : i64
// CPU-NEXT:   %[[cm1_i64:.*]] = arith.constant -1 : i64
// CPU-NEXT:   %[[c8_i64:.*]] = arith.constant 8 : i64
// CPU-NEXT:   %[[c1_i64:.*]] = arith.constant 1 : i64
// CPU-NEXT:   simt.parallel tasks {
// CPU-NEXT:   ^bb0(%[[task:.*]]: i64):
// CPU-NEXT:     scf.for %[[i:.*]] = %[[c0_i64]] to %[[c4_i64]] step %[[c1_i64]] : i64 {
// CPU-NEXT:       %[[broadcast:.*]] = vector.broadcast %[[constant]] : f32 to vector<8xf32>
// CPU-NEXT:       %[[loop:.*]] = scf.for %[[i_1:.*]] = %[[c0_i64]] to %[[c3_i64]] step %[[c1_i64]] iter_args(%[[carried:.*]] = %[[broadcast]]) -> (vector<8xf32>) : i64 {
// CPU-NEXT:         %[[addi:.*]] = arith.addi %[[i]], %[[i_1]] : i64
// CPU-NEXT:         %[[addi_1:.*]] = arith.addi %[[addi]], %[[cm1_i64]] : i64
// CPU-NEXT:         %[[cmpi:.*]] = arith.cmpi ult, %[[addi_1]], %[[c4_i64]] : i64
// CPU-NEXT:         %[[if:.*]] = scf.if %[[cmpi]] -> (vector<8xf32>) {
// CPU-NEXT:           %[[muli:.*]] = arith.muli %[[i]], %[[c8_i64]] : i64
// CPU-NEXT:           %[[muli_1:.*]] = arith.muli %[[i_1]], %[[c8_i64]] : i64
// CPU-NEXT:           %[[addi_2:.*]] = arith.addi %[[muli]], %[[muli_1]] : i64
// CPU-NEXT:           %[[load:.*]] = simt.load %[[arg]], %[[addi_2]] {offsets = [-8]} : memref<32xf32>, i64 -> vector<8xf32>
// CPU-NEXT:           scf.yield %[[load]] : vector<8xf32>
// CPU-NEXT:         } else {
// CPU-NEXT:           scf.yield %[[broadcast]] : vector<8xf32>
// CPU-NEXT:         }
// CPU-NEXT:         %[[load_1:.*]] = simt.load %[[arg_1]], %[[i_1]] {offsets = [0]} : memref<3xf32>, i64 -> f32
// CPU-NEXT:         %[[select:.*]] = arith.select %[[cmpi]], %[[load_1]], %[[constant]] : f32
// CPU-NEXT:         %[[broadcast_1:.*]] = vector.broadcast %[[select]] : f32 to vector<8xf32>
// CPU-NEXT:         %[[mulf:.*]] = arith.mulf %[[if]], %[[broadcast_1]] : vector<8xf32>
// CPU-NEXT:         %[[addf:.*]] = arith.addf %[[carried]], %[[mulf]] : vector<8xf32>
// CPU-NEXT:         scf.yield %[[addf]] : vector<8xf32>
// CPU-NEXT:       }
// CPU-NEXT:       %[[muli_2:.*]] = arith.muli %[[i]], %[[c8_i64]] : i64
// CPU-NEXT:       simt.store %[[loop]], %[[arg_2]], %[[muli_2]] {offsets = [0]} : vector<8xf32>, memref<32xf32>, i64
// CPU-NEXT:     }
// CPU-NEXT:   }
// CPU-NEXT:   func.return
// CPU-NEXT: }
// CPU-NEXT: func.func @convolution(%x: !migraphx.shaped<1x1x4x8xf32, 32x32x8x1>, %w: !migraphx.shaped<1x1x3x1xf32, 3x3x1x1>) -> !migraphx.shaped<1x1x4x8xf32, 32x32x8x1> attributes {mixr.target = "avx2"} {
// CPU-NEXT:   %x_buffer = host.buffer %x : !migraphx.shaped<1x1x4x8xf32, 32x32x8x1> -> memref<32xf32>
// CPU-NEXT:   %w_buffer = host.buffer %w : !migraphx.shaped<1x1x3x1xf32, 3x3x1x1> -> memref<3xf32>
// CPU-NEXT:   %out = host.alloc -> memref<32xf32>
// CPU-NEXT:   host.launch %x_buffer, %w_buffer, %out {blocks = 1, kernel = @convolution_contract} : memref<32xf32>, memref<3xf32>, memref<32xf32>
// CPU-NEXT:   %[[result:.*]] = host.result %out : memref<32xf32> -> !migraphx.shaped<1x1x4x8xf32, 32x32x8x1>
// CPU-NEXT:   func.return %[[result]] : !migraphx.shaped<1x1x4x8xf32, 32x32x8x1>
// CPU-NEXT: }

// A thread makes four pixels of row t/2. Its three taps are the runs at -8, 0 and 8, each under its
// own mask bit.
// GPU:      func.func private @convolution_contract(%[[arg:.*]]: memref<32xf32>, %[[arg_1:.*]]: memref<3xf32>, %[[arg_2:.*]]: memref<32xf32>) attributes {mixr.target = "sm_90a", simt.threads = 32 : i64, simt.scratch_bytes = 0 : i64{{.*}}
// GPU-NEXT:   %[[constant:.*]] = arith.constant 0.000000e+00 : f32
// GPU-NEXT:   %[[c4_i32:.*]] = arith.constant 4 : i32
// GPU-NEXT:   %[[c2_i32:.*]] = arith.constant 2 : i32
// GPU-NEXT:   %[[constant_1:.*]] = arith.constant dense<[-1, 0, 1]> : vector<3xi32>
// GPU-NEXT:   %[[constant_2:.*]] = arith.constant dense<[0, 1, 2, 3]> : vector<4xi32>
// GPU-NEXT:   %[[c32_i32:.*]] = arith.constant 32 : i32
// GPU-NEXT:   %[[c0_i32:.*]] = arith.constant 0 : i32
// GPU-NEXT:   simt.grid_dependency_wait
// GPU-NEXT:   %[[thread:.*]] = simt.thread_id -> i32
// GPU-NEXT:   %[[muli:.*]] = arith.muli %[[thread]], %[[c4_i32]] : i32
// GPU-NEXT:   %[[divui:.*]] = arith.divui %[[thread]], %[[c2_i32]] : i32
// GPU-NEXT:   %[[broadcast:.*]] = vector.broadcast %[[divui]] : i32 to vector<3xi32>
// GPU-NEXT:   %[[addi:.*]] = arith.addi %[[broadcast]], %[[constant_1]] : vector<3xi32>
// GPU-NEXT:   %[[broadcast_1:.*]] = vector.broadcast %[[c4_i32]] : i32 to vector<3xi32>
// GPU-NEXT:   %[[cmpi:.*]] = arith.cmpi ult, %[[addi]], %[[broadcast_1]] : vector<3xi32>
// GPU-NEXT:   %[[broadcast_2:.*]] = vector.broadcast %[[muli]] : i32 to vector<4xi32>
// GPU-NEXT:   %[[addi_1:.*]] = arith.addi %[[broadcast_2]], %[[constant_2]] : vector<4xi32>
// GPU-NEXT:   %[[broadcast_3:.*]] = vector.broadcast %[[c32_i32]] : i32 to vector<4xi32>
// GPU-NEXT:   %[[cmpi_1:.*]] = arith.cmpi ult, %[[addi_1]], %[[broadcast_3]] : vector<4xi32>
// GPU-NEXT:   %[[shuffle:.*]] = vector.shuffle %[[cmpi]], %[[cmpi]] [0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 1, 2] : vector<3xi1>, vector<3xi1>
// GPU-NEXT:   %[[shuffle_1:.*]] = vector.shuffle %[[cmpi_1]], %[[cmpi_1]] [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3] : vector<4xi1>, vector<4xi1>
// GPU-NEXT:   %[[andi:.*]] = arith.andi %[[shuffle]], %[[shuffle_1]] : vector<12xi1>
// GPU-NEXT:   %[[shuffle_2:.*]] = vector.shuffle %[[andi]], %[[andi]] [0, 1, 2] : vector<12xi1>, vector<12xi1>
// GPU-NEXT:   %[[load:.*]] = simt.load %[[arg]], %[[muli]], %[[shuffle_2]] {offsets = [-8, 0, 8]} : memref<32xf32>, i32, vector<3xi1> -> vector<12xf32>
// GPU-NEXT:   %[[shuffle_3:.*]] = vector.shuffle %[[load]], %[[load]] [0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11] : vector<12xf32>, vector<12xf32>
// GPU-NEXT:   %[[load_1:.*]] = simt.load %[[arg_1]], %[[c0_i32]] {offsets = [0, 1, 2]} : memref<3xf32>, i32 -> vector<3xf32>
// GPU-NEXT:   %[[broadcast_4:.*]] = vector.broadcast %[[constant]] : f32 to vector<3xf32>
// GPU-NEXT:   %[[select:.*]] = arith.select %[[cmpi]], %[[load_1]], %[[broadcast_4]] : vector<3xi1>, vector<3xf32>
// GPU-NEXT:   %[[shuffle_4:.*]] = vector.shuffle %[[select]], %[[select]] [0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 1, 2] : vector<3xf32>, vector<3xf32>
// GPU-NEXT:   %[[mulf:.*]] = arith.mulf %[[shuffle_3]], %[[shuffle_4]] : vector<12xf32>
// GPU-NEXT:   %[[shuffle_5:.*]] = vector.shuffle %[[mulf]], %[[mulf]] [2, 5, 8, 11] : vector<12xf32>, vector<12xf32>
// GPU-NEXT:   %[[shuffle_6:.*]] = vector.shuffle %[[mulf]], %[[mulf]] [0, 3, 6, 9] : vector<12xf32>, vector<12xf32>
// GPU-NEXT:   %[[shuffle_7:.*]] = vector.shuffle %[[mulf]], %[[mulf]] [1, 4, 7, 10] : vector<12xf32>, vector<12xf32>
// GPU-NEXT:   %[[addf:.*]] = arith.addf %[[shuffle_6]], %[[shuffle_7]] : vector<4xf32>
// GPU-NEXT:   %[[addf_1:.*]] = arith.addf %[[addf]], %[[shuffle_5]] : vector<4xf32>
// GPU-NEXT:   %[[extract:.*]] = vector.extract %[[cmpi_1]][0] : i1 from vector<4xi1>
// GPU-NEXT:   simt.store %[[addf_1]], %[[arg_2]], %[[muli]], %[[extract]] {offsets = [0]} : vector<4xf32>, memref<32xf32>, i32, i1
// GPU-NEXT:   func.return
// GPU-NEXT: }
// GPU-NEXT: func.func @convolution(%x: !migraphx.shaped<1x1x4x8xf32, 32x32x8x1>, %w: !migraphx.shaped<1x1x3x1xf32, 3x3x1x1>) -> !migraphx.shaped<1x1x4x8xf32, 32x32x8x1> attributes {mixr.target = "sm_90a"} {
// GPU-NEXT:   %x_buffer = host.buffer %x : !migraphx.shaped<1x1x4x8xf32, 32x32x8x1> -> memref<32xf32>
// GPU-NEXT:   %w_buffer = host.buffer %w : !migraphx.shaped<1x1x3x1xf32, 3x3x1x1> -> memref<3xf32>
// GPU-NEXT:   %out = host.alloc -> memref<32xf32>
// GPU-NEXT:   host.launch %x_buffer, %w_buffer, %out {blocks = 1, kernel = @convolution_contract} : memref<32xf32>, memref<3xf32>, memref<32xf32>
// GPU-NEXT:   %[[result:.*]] = host.result %out : memref<32xf32> -> !migraphx.shaped<1x1x4x8xf32, 32x32x8x1>
// GPU-NEXT:   func.return %[[result]] : !migraphx.shaped<1x1x4x8xf32, 32x32x8x1>
// GPU-NEXT: }
