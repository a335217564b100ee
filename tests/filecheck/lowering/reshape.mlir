// RUN: mixr-opt %s -p 'fuse,schedule{target=avx2}' | filecheck %s --check-prefix=CPU
// RUN: mixr-opt %s -p 'fuse,schedule{target=sm_90a}' | filecheck %s --check-prefix=GPU
// ../update_checks.py writes the checks, and tests/e2e/test_lowered_ir.py runs these nests.

// The reshape collapses axes that are apart in memory. It is a copy through an index map.
func.func @reshape(%x: !migraphx.shaped<4x50x16xf32, 800x16x1>) -> !migraphx.shaped<50x64xf32, 64x1> {
  %0 = migraphx.transpose %x {permutation = [1, 0, 2]} : <4x50x16xf32, 800x16x1> -> <50x4x16xf32, 16x800x1>
  %1 = migraphx.reshape %0 {dims = [50, 64]} : <50x4x16xf32, 16x800x1> -> <50x64xf32, 64x1>
  return %1 : !migraphx.shaped<50x64xf32, 64x1>
}

// out[64*i + 16*j + k] = x[800*j + 16*i + k], with the 16 values of k in two SIMD vectors.
// CPU:      func.func private @reshape_map_reduce(%[[arg:.*]]: memref<3200xf32>, %[[arg_1:.*]]: memref<3200xf32>) attributes {mixr.target = "avx2", simt.threads = 1 : i64, simt.scratch_bytes = 0 : i64{{.*}}
// CPU-NEXT:   %[[c50_i64:.*]] = arith.constant 50 : i64
// CPU-NEXT:   %[[c0_i64:.*]] = arith.constant 0 : i64
// CPU-NEXT:   %[[c4_i64:.*]] = arith.constant 4 : i64
// CPU-NEXT:   %[[c800_i64:.*]] = arith.constant 800 : i64
// CPU-NEXT:   %[[c16_i64:.*]] = arith.constant 16 : i64
// CPU-NEXT:   %[[c64_i64:.*]] = arith.constant 64 : i64
// CPU-NEXT:   %[[c1_i64:.*]] = arith.constant 1 : i64
// CPU-NEXT:   simt.parallel tasks {
// CPU-NEXT:   ^bb0(%[[task:.*]]: i64):
// CPU-NEXT:     scf.for %[[i:.*]] = %[[c0_i64]] to %[[c50_i64]] step %[[c1_i64]] : i64 {
// CPU-NEXT:       scf.for %[[i_1:.*]] = %[[c0_i64]] to %[[c4_i64]] step %[[c1_i64]] : i64 {
// CPU-NEXT:         %[[muli:.*]] = arith.muli %[[i_1]], %[[c800_i64]] : i64
// CPU-NEXT:         %[[muli_1:.*]] = arith.muli %[[i]], %[[c16_i64]] : i64
// CPU-NEXT:         %[[addi:.*]] = arith.addi %[[muli]], %[[muli_1]] : i64
// CPU-NEXT:         %[[load:.*]] = simt.load %[[arg]], %[[addi]] {offsets = [0, 8]} : memref<3200xf32>, i64 -> vector<16xf32>
// CPU-NEXT:         %[[muli_2:.*]] = arith.muli %[[i]], %[[c64_i64]] : i64
// CPU-NEXT:         %[[muli_3:.*]] = arith.muli %[[i_1]], %[[c16_i64]] : i64
// CPU-NEXT:         %[[addi_1:.*]] = arith.addi %[[muli_2]], %[[muli_3]] : i64
// CPU-NEXT:         simt.store %[[load]], %[[arg_1]], %[[addi_1]] {offsets = [0, 8]} : vector<16xf32>, memref<3200xf32>, i64
// CPU-NEXT:       }
// CPU-NEXT:     }
// CPU-NEXT:   }
// CPU-NEXT:   func.return
// CPU-NEXT: }
// CPU-NEXT: func.func @reshape(%x: !migraphx.shaped<4x50x16xf32, 800x16x1>) -> !migraphx.shaped<50x64xf32, 64x1> attributes {mixr.target = "avx2"} {
// CPU-NEXT:   %x_buffer = host.buffer %x : !migraphx.shaped<4x50x16xf32, 800x16x1> -> memref<3200xf32>
// CPU-NEXT:   %out = host.alloc -> memref<3200xf32>
// CPU-NEXT:   host.launch %x_buffer, %out {blocks = 1, kernel = @reshape_map_reduce} : memref<3200xf32>, memref<3200xf32>
// CPU-NEXT:   %[[result:.*]] = host.result %out : memref<3200xf32> -> !migraphx.shaped<50x64xf32, 64x1>
// CPU-NEXT:   func.return %[[result]] : !migraphx.shaped<50x64xf32, 64x1>
// CPU-NEXT: }

// Thread t of block b moves the four elements from 1024*b + 4*t on, if that is below 3200. It reads
// them at 800*(t/4 % 4) + 256*b + 16*(t/16) + 4*(t % 4).
// GPU:      func.func private @reshape_map_reduce(%[[arg:.*]]: memref<3200xf32>, %[[arg_1:.*]]: memref<3200xf32>) attributes {mixr.target = "sm_90a", simt.threads = 256 : i64, simt.scratch_bytes = 0 : i64{{.*}}
// GPU-NEXT:   %[[c4_i32:.*]] = arith.constant 4 : i32
// GPU-NEXT:   %[[c16_i32:.*]] = arith.constant 16 : i32
// GPU-NEXT:   %[[c800_i32:.*]] = arith.constant 800 : i32
// GPU-NEXT:   %[[c256_i32:.*]] = arith.constant 256 : i32
// GPU-NEXT:   %[[c1024_i32:.*]] = arith.constant 1024 : i32
// GPU-NEXT:   %[[constant:.*]] = arith.constant dense<[0, 1, 2, 3]> : vector<4xi32>
// GPU-NEXT:   %[[c3200_i32:.*]] = arith.constant 3200 : i32
// GPU-NEXT:   simt.grid_dependency_wait
// GPU-NEXT:   %[[block:.*]] = simt.block_id -> i32
// GPU-NEXT:   %[[thread:.*]] = simt.thread_id -> i32
// GPU-NEXT:   %[[divui:.*]] = arith.divui %[[thread]], %[[c4_i32]] : i32
// GPU-NEXT:   %[[remui:.*]] = arith.remui %[[divui]], %[[c4_i32]] : i32
// GPU-NEXT:   %[[divui_1:.*]] = arith.divui %[[thread]], %[[c16_i32]] : i32
// GPU-NEXT:   %[[remui_1:.*]] = arith.remui %[[thread]], %[[c4_i32]] : i32
// GPU-NEXT:   %[[muli:.*]] = arith.muli %[[remui]], %[[c800_i32]] : i32
// GPU-NEXT:   %[[muli_1:.*]] = arith.muli %[[block]], %[[c256_i32]] : i32
// GPU-NEXT:   %[[muli_2:.*]] = arith.muli %[[divui_1]], %[[c16_i32]] : i32
// GPU-NEXT:   %[[muli_3:.*]] = arith.muli %[[remui_1]], %[[c4_i32]] : i32
// GPU-NEXT:   %[[addi:.*]] = arith.addi %[[muli]], %[[muli_1]] : i32
// GPU-NEXT:   %[[addi_1:.*]] = arith.addi %[[addi]], %[[muli_2]] : i32
// GPU-NEXT:   %[[addi_2:.*]] = arith.addi %[[addi_1]], %[[muli_3]] : i32
// GPU-NEXT:   %[[muli_4:.*]] = arith.muli %[[block]], %[[c1024_i32]] : i32
// GPU-NEXT:   %[[muli_5:.*]] = arith.muli %[[thread]], %[[c4_i32]] : i32
// GPU-NEXT:   %[[addi_3:.*]] = arith.addi %[[muli_4]], %[[muli_5]] : i32
// GPU-NEXT:   %[[broadcast:.*]] = vector.broadcast %[[addi_3]] : i32 to vector<4xi32>
// GPU-NEXT:   %[[addi_4:.*]] = arith.addi %[[broadcast]], %[[constant]] : vector<4xi32>
// GPU-NEXT:   %[[broadcast_1:.*]] = vector.broadcast %[[c3200_i32]] : i32 to vector<4xi32>
// GPU-NEXT:   %[[cmpi:.*]] = arith.cmpi ult, %[[addi_4]], %[[broadcast_1]] : vector<4xi32>
// GPU-NEXT:   %[[extract:.*]] = vector.extract %[[cmpi]][0] : i1 from vector<4xi1>
// GPU-NEXT:   %[[load:.*]] = simt.load %[[arg]], %[[addi_2]], %[[extract]] {offsets = [0]} : memref<3200xf32>, i32, i1 -> vector<4xf32>
// GPU-NEXT:   simt.store %[[load]], %[[arg_1]], %[[addi_3]], %[[extract]] {offsets = [0]} : vector<4xf32>, memref<3200xf32>, i32, i1
// GPU-NEXT:   func.return
// GPU-NEXT: }
// GPU-NEXT: func.func @reshape(%x: !migraphx.shaped<4x50x16xf32, 800x16x1>) -> !migraphx.shaped<50x64xf32, 64x1> attributes {mixr.target = "sm_90a"} {
// GPU-NEXT:   %x_buffer = host.buffer %x : !migraphx.shaped<4x50x16xf32, 800x16x1> -> memref<3200xf32>
// GPU-NEXT:   %out = host.alloc -> memref<3200xf32>
// GPU-NEXT:   host.launch %x_buffer, %out {blocks = 4, kernel = @reshape_map_reduce} : memref<3200xf32>, memref<3200xf32>
// GPU-NEXT:   %[[result:.*]] = host.result %out : memref<3200xf32> -> !migraphx.shaped<50x64xf32, 64x1>
// GPU-NEXT:   func.return %[[result]] : !migraphx.shaped<50x64xf32, 64x1>
// GPU-NEXT: }
