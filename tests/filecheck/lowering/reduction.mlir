// RUN: mixr-opt %s -p 'fuse,schedule{target=avx2}' | filecheck %s --check-prefix=CPU
// RUN: mixr-opt %s -p 'fuse,schedule{target=sm_90a}' | filecheck %s --check-prefix=GPU
// ../update_checks.py writes the checks, and tests/e2e/test_lowered_ir.py runs these nests.

// The sum is taken in f32, and rounded once.
func.func @reduction(%x: !migraphx.shaped<300x32xf16, 32x1>)
    -> !migraphx.shaped<300x1xf16, 1x1> {
  %0 = migraphx.reduce_mean %x {axes = [1]}
      : <300x32xf16, 32x1> -> <300x1xf16, 1x1>
  return %0 : !migraphx.shaped<300x1xf16, 1x1>
}

// Row i starts at 32*i, and is summed as a tree of halves.
// CPU:      func.func private @reduction_map_reduce(%[[arg:.*]]: memref<9600xf16>, %[[arg_1:.*]]: memref<300xf16>) attributes {mixr.target = "avx2", simt.threads = 1 : i64, simt.scratch_bytes = 0 : i64{{.*}}
// CPU-NEXT:   %[[c300_i64:.*]] = arith.constant 300 : i64
// CPU-NEXT:   %[[c0_i64:.*]] = arith.constant 0 : i64
// CPU-NEXT:   %[[constant:.*]] = arith.constant 0.000000e+00 : f32
// CPU-NEXT:   %[[c32_i64:.*]] = arith.constant 32 : i64
// CPU-NEXT:   %[[constant_1:.*]] = arith.constant 3.200000e+01 : f32
// CPU-NEXT:   %[[c1_i64:.*]] = arith.constant 1 : i64
// CPU-NEXT:   simt.parallel tasks {
// CPU-NEXT:   ^bb0(%[[task:.*]]: i64):
// CPU-NEXT:     scf.for %[[i:.*]] = %[[c0_i64]] to %[[c300_i64]] step %[[c1_i64]] : i64 {
// CPU-NEXT:       %[[broadcast:.*]] = vector.broadcast %[[constant]] : f32 to vector<8xf32>
// CPU-NEXT:       %[[muli:.*]] = arith.muli %[[i]], %[[c32_i64]] : i64
// CPU-NEXT:       %[[load:.*]] = simt.load %[[arg]], %[[muli]] {offsets = [0, 16]} : memref<9600xf16>, i64 -> vector<32xf16>
// CPU-NEXT:       %[[extf:.*]] = arith.extf %[[load]] : vector<32xf16> to vector<32xf32>
// CPU-NEXT:       %[[shuffle:.*]] = vector.shuffle %[[extf]], %[[extf]] [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] : vector<32xf32>, vector<32xf32>
// CPU-NEXT:       %[[shuffle_1:.*]] = vector.shuffle %[[extf]], %[[extf]] [16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31] : vector<32xf32>, vector<32xf32>
// CPU-NEXT:       %[[addf:.*]] = arith.addf %[[shuffle]], %[[shuffle_1]] : vector<16xf32>
// CPU-NEXT:       %[[shuffle_2:.*]] = vector.shuffle %[[addf]], %[[addf]] [0, 1, 2, 3, 4, 5, 6, 7] : vector<16xf32>, vector<16xf32>
// CPU-NEXT:       %[[shuffle_3:.*]] = vector.shuffle %[[addf]], %[[addf]] [8, 9, 10, 11, 12, 13, 14, 15] : vector<16xf32>, vector<16xf32>
// CPU-NEXT:       %[[addf_1:.*]] = arith.addf %[[shuffle_2]], %[[shuffle_3]] : vector<8xf32>
// CPU-NEXT:       %[[addf_2:.*]] = arith.addf %[[addf_1]], %[[broadcast]] : vector<8xf32>
// CPU-NEXT:       %[[shuffle_4:.*]] = vector.shuffle %[[addf_2]], %[[addf_2]] [0, 1, 2, 3] : vector<8xf32>, vector<8xf32>
// CPU-NEXT:       %[[shuffle_5:.*]] = vector.shuffle %[[addf_2]], %[[addf_2]] [4, 5, 6, 7] : vector<8xf32>, vector<8xf32>
// CPU-NEXT:       %[[addf_3:.*]] = arith.addf %[[shuffle_4]], %[[shuffle_5]] : vector<4xf32>
// CPU-NEXT:       %[[shuffle_6:.*]] = vector.shuffle %[[addf_3]], %[[addf_3]] [0, 1] : vector<4xf32>, vector<4xf32>
// CPU-NEXT:       %[[shuffle_7:.*]] = vector.shuffle %[[addf_3]], %[[addf_3]] [2, 3] : vector<4xf32>, vector<4xf32>
// CPU-NEXT:       %[[addf_4:.*]] = arith.addf %[[shuffle_6]], %[[shuffle_7]] : vector<2xf32>
// CPU-NEXT:       %[[extract:.*]] = vector.extract %[[addf_4]][0] : f32 from vector<2xf32>
// CPU-NEXT:       %[[extract_1:.*]] = vector.extract %[[addf_4]][1] : f32 from vector<2xf32>
// CPU-NEXT:       %[[addf_5:.*]] = arith.addf %[[extract]], %[[extract_1]] : f32
// CPU-NEXT:       %[[divf:.*]] = arith.divf %[[addf_5]], %[[constant_1]] : f32
// CPU-NEXT:       %[[truncf:.*]] = arith.truncf %[[divf]] : f32 to f16
// CPU-NEXT:       simt.store %[[truncf]], %[[arg_1]], %[[i]] {offsets = [0]} : f16, memref<300xf16>, i64
// CPU-NEXT:     }
// CPU-NEXT:   }
// CPU-NEXT:   func.return
// CPU-NEXT: }
// CPU-NEXT: func.func @reduction(%x: !migraphx.shaped<300x32xf16, 32x1>) -> !migraphx.shaped<300x1xf16, 1x1> attributes {mixr.target = "avx2"} {
// CPU-NEXT:   %x_buffer = host.buffer %x : !migraphx.shaped<300x32xf16, 32x1> -> memref<9600xf16>
// CPU-NEXT:   %out = host.alloc -> memref<300xf16>
// CPU-NEXT:   host.launch %x_buffer, %out {blocks = 1, kernel = @reduction_map_reduce} : memref<9600xf16>, memref<300xf16>
// CPU-NEXT:   %[[result:.*]] = host.result %out : memref<300xf16> -> !migraphx.shaped<300x1xf16, 1x1>
// CPU-NEXT:   func.return %[[result]] : !migraphx.shaped<300x1xf16, 1x1>
// CPU-NEXT: }

// A row is short, so thread t of block b sums all of row 256*b + t, if that is below 300.
// GPU:      func.func private @reduction_map_reduce(%[[arg:.*]]: memref<9600xf16>, %[[arg_1:.*]]: memref<300xf16>) attributes {mixr.target = "sm_90a", simt.threads = 256 : i64, simt.scratch_bytes = 0 : i64{{.*}}
// GPU-NEXT:   %[[c8192_i32:.*]] = arith.constant 8192 : i32
// GPU-NEXT:   %[[c32_i32:.*]] = arith.constant 32 : i32
// GPU-NEXT:   %[[c256_i32:.*]] = arith.constant 256 : i32
// GPU-NEXT:   %[[c300_i32:.*]] = arith.constant 300 : i32
// GPU-NEXT:   %[[constant:.*]] = arith.constant 3.200000e+01 : f32
// GPU-NEXT:   simt.grid_dependency_wait
// GPU-NEXT:   %[[block:.*]] = simt.block_id -> i32
// GPU-NEXT:   %[[thread:.*]] = simt.thread_id -> i32
// GPU-NEXT:   %[[muli:.*]] = arith.muli %[[block]], %[[c8192_i32]] : i32
// GPU-NEXT:   %[[muli_1:.*]] = arith.muli %[[thread]], %[[c32_i32]] : i32
// GPU-NEXT:   %[[addi:.*]] = arith.addi %[[muli]], %[[muli_1]] : i32
// GPU-NEXT:   %[[muli_2:.*]] = arith.muli %[[block]], %[[c256_i32]] : i32
// GPU-NEXT:   %[[addi_1:.*]] = arith.addi %[[muli_2]], %[[thread]] : i32
// GPU-NEXT:   %[[cmpi:.*]] = arith.cmpi ult, %[[addi_1]], %[[c300_i32]] : i32
// GPU-NEXT:   %[[load:.*]] = simt.load %[[arg]], %[[addi]], %[[cmpi]] {offsets = [0, 8, 16, 24]} : memref<9600xf16>, i32, i1 -> vector<32xf16>
// GPU-NEXT:   %[[extf:.*]] = arith.extf %[[load]] : vector<32xf16> to vector<32xf32>
// GPU-NEXT:   %[[shuffle:.*]] = vector.shuffle %[[extf]], %[[extf]] [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] : vector<32xf32>, vector<32xf32>
// GPU-NEXT:   %[[shuffle_1:.*]] = vector.shuffle %[[extf]], %[[extf]] [16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31] : vector<32xf32>, vector<32xf32>
// GPU-NEXT:   %[[addf:.*]] = arith.addf %[[shuffle]], %[[shuffle_1]] : vector<16xf32>
// GPU-NEXT:   %[[shuffle_2:.*]] = vector.shuffle %[[addf]], %[[addf]] [0, 1, 2, 3, 4, 5, 6, 7] : vector<16xf32>, vector<16xf32>
// GPU-NEXT:   %[[shuffle_3:.*]] = vector.shuffle %[[addf]], %[[addf]] [8, 9, 10, 11, 12, 13, 14, 15] : vector<16xf32>, vector<16xf32>
// GPU-NEXT:   %[[addf_1:.*]] = arith.addf %[[shuffle_2]], %[[shuffle_3]] : vector<8xf32>
// GPU-NEXT:   %[[shuffle_4:.*]] = vector.shuffle %[[addf_1]], %[[addf_1]] [0, 1, 2, 3] : vector<8xf32>, vector<8xf32>
// GPU-NEXT:   %[[shuffle_5:.*]] = vector.shuffle %[[addf_1]], %[[addf_1]] [4, 5, 6, 7] : vector<8xf32>, vector<8xf32>
// GPU-NEXT:   %[[addf_2:.*]] = arith.addf %[[shuffle_4]], %[[shuffle_5]] : vector<4xf32>
// GPU-NEXT:   %[[shuffle_6:.*]] = vector.shuffle %[[addf_2]], %[[addf_2]] [0, 1] : vector<4xf32>, vector<4xf32>
// GPU-NEXT:   %[[shuffle_7:.*]] = vector.shuffle %[[addf_2]], %[[addf_2]] [2, 3] : vector<4xf32>, vector<4xf32>
// GPU-NEXT:   %[[addf_3:.*]] = arith.addf %[[shuffle_6]], %[[shuffle_7]] : vector<2xf32>
// GPU-NEXT:   %[[extract:.*]] = vector.extract %[[addf_3]][0] : f32 from vector<2xf32>
// GPU-NEXT:   %[[extract_1:.*]] = vector.extract %[[addf_3]][1] : f32 from vector<2xf32>
// GPU-NEXT:   %[[addf_4:.*]] = arith.addf %[[extract]], %[[extract_1]] : f32
// GPU-NEXT:   %[[divf:.*]] = arith.divf %[[addf_4]], %[[constant]] : f32
// GPU-NEXT:   %[[truncf:.*]] = arith.truncf %[[divf]] : f32 to f16
// GPU-NEXT:   simt.store %[[truncf]], %[[arg_1]], %[[addi_1]], %[[cmpi]] {offsets = [0]} : f16, memref<300xf16>, i32, i1
// GPU-NEXT:   func.return
// GPU-NEXT: }
// GPU-NEXT: func.func @reduction(%x: !migraphx.shaped<300x32xf16, 32x1>) -> !migraphx.shaped<300x1xf16, 1x1> attributes {mixr.target = "sm_90a"} {
// GPU-NEXT:   %x_buffer = host.buffer %x : !migraphx.shaped<300x32xf16, 32x1> -> memref<9600xf16>
// GPU-NEXT:   %out = host.alloc -> memref<300xf16>
// GPU-NEXT:   host.launch %x_buffer, %out {blocks = 2, kernel = @reduction_map_reduce} : memref<9600xf16>, memref<300xf16>
// GPU-NEXT:   %[[result:.*]] = host.result %out : memref<300xf16> -> !migraphx.shaped<300x1xf16, 1x1>
// GPU-NEXT:   func.return %[[result]] : !migraphx.shaped<300x1xf16, 1x1>
// GPU-NEXT: }
