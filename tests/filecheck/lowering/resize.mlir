// RUN: mixr-opt %s -p 'fuse,schedule{target=avx2}' | filecheck %s --check-prefix=CPU
// RUN: mixr-opt %s -p 'fuse,schedule{target=sm_90a}' | filecheck %s --check-prefix=GPU
// ../update_checks.py writes the checks, and tests/e2e/test_lowered_ir.py runs these nests.

// Taps and weights depend on the output index alone, so they are tables.
func.func @resize(%x: !migraphx.shaped<3x2x64xf32, 128x64x1>)
    -> !migraphx.shaped<3x4x64xf32, 256x64x1> {
  %0 = migraphx.resize %x {mode = "linear", scales = [1.0, 2.0, 1.0]}
      : <3x2x64xf32, 128x64x1> -> <3x4x64xf32, 256x64x1>
  return %0 : !migraphx.shaped<3x4x64xf32, 256x64x1>
}

// The loop over output rows carries the last two source rows, and loads only those that it has not
// seen. A source row is clamped to [0, 1].
// CPU:      func.func private @resize_resample(%[[arg:.*]]: memref<4xi32>, %[[arg_1:.*]]: memref<384xf32>, %[[arg_2:.*]]: memref<8xf32>, %[[arg_3:.*]]: memref<768xf32>) attributes {mixr.target = "avx2", simt.threads = 1 : i64, simt.scratch_bytes = 0 : i64{{.*}}
// CPU-NEXT:   %[[c0_i64:.*]] = arith.constant 0 : i64
// CPU-NEXT:   %[[c3_i64:.*]] = arith.constant 3 : i64
// CPU-NEXT:   %[[c4_i64:.*]] = arith.constant 4 : i64
// CPU-NEXT:   %[[constant:.*]] = arith.constant 0.000000e+00 : f32
// CPU-NEXT:   %[[cm2_i32:.*]] = arith.constant -2 : i32
// CPU-NEXT:   %[[c4_i32:.*]] = arith.constant 4 : i32
// CPU-NEXT:   %[[c0_i32:.*]] = arith.constant 0 : i32
// CPU-NEXT:   %[[c2_i32:.*]] = arith.constant 2 : i32
// CPU-NEXT:   %[[c1_i32:.*]] = arith.constant 1 : i32
// CPU-NEXT:   %[[c128_i64:.*]] = arith.constant 128 : i64
// CPU-NEXT:   %[[c64_i64:.*]] = arith.constant 64 : i64
// CPU-NEXT:   %[[c16_i64:.*]] = arith.constant 16 : i64
// CPU-NEXT:   %[[c256_i64:.*]] = arith.constant 256 : i64
// CPU-NEXT:   %[[c1_i64:.*]] = arith.constant 1 : i64
// CPU-NEXT:   simt.parallel tasks {
// CPU-NEXT:   ^bb0(%[[task:.*]]: i64):
// CPU-NEXT:     %[[addi:.*]] = arith.addi %[[c0_i64]], %[[c3_i64]] : i64
// CPU-NEXT:     %[[minsi:.*]] = arith.minsi %[[addi]], %[[c3_i64]] : i64
// CPU-NEXT:     scf.for %[[i:.*]] = %[[c0_i64]] to %[[minsi]] step %[[c1_i64]] : i64 {
// CPU-NEXT:       scf.for %[[i_1:.*]] = %[[c0_i64]] to %[[c4_i64]] step %[[c1_i64]] : i64 {
// CPU-NEXT:         %[[broadcast:.*]] = vector.broadcast %[[constant]] : f32 to vector<16xf32>
// CPU-NEXT:         %[[minsi_1:.*]] = arith.minsi %[[c4_i32]], %[[c4_i32]] : i32
// CPU-NEXT:         %[[loop:.*]], %[[loop_1:.*]], %[[loop_2:.*]] = scf.for %[[i_2:.*]] = %[[c0_i32]] to %[[minsi_1]] step %[[c1_i32]] iter_args(%[[carried:.*]] = %[[broadcast]], %[[carried_1:.*]] = %[[broadcast]], %[[carried_2:.*]] = %[[cm2_i32]]) -> (vector<16xf32>, vector<16xf32>, i32) : i32 {
// CPU-NEXT:           %[[extsi:.*]] = arith.extsi %[[i_2]] : i32 to i64
// CPU-NEXT:           %[[load:.*]] = simt.load %[[arg]], %[[extsi]] {offsets = [0]} : memref<4xi32>, i64 -> i32
// CPU-NEXT:           %[[maxsi:.*]] = arith.maxsi %[[load]], %[[carried_2]] : i32
// CPU-NEXT:           %[[addi_1:.*]] = arith.addi %[[load]], %[[c2_i32]] : i32
// CPU-NEXT:           %[[loop_3:.*]], %[[loop_4:.*]] = scf.for %[[i_3:.*]] = %[[maxsi]] to %[[addi_1]] step %[[c1_i32]] iter_args(%[[carried_3:.*]] = %[[carried]], %[[carried_4:.*]] = %[[carried_1]]) -> (vector<16xf32>, vector<16xf32>) : i32 {
// CPU-NEXT:             %[[maxsi_1:.*]] = arith.maxsi %[[i_3]], %[[c0_i32]] : i32
// CPU-NEXT:             %[[minsi_2:.*]] = arith.minsi %[[maxsi_1]], %[[c1_i32]] : i32
// CPU-NEXT:             %[[extsi_1:.*]] = arith.extsi %[[minsi_2]] : i32 to i64
// CPU-NEXT:             %[[muli:.*]] = arith.muli %[[i]], %[[c128_i64]] : i64
// CPU-NEXT:             %[[muli_1:.*]] = arith.muli %[[extsi_1]], %[[c64_i64]] : i64
// CPU-NEXT:             %[[muli_2:.*]] = arith.muli %[[i_1]], %[[c16_i64]] : i64
// CPU-NEXT:             %[[addi_2:.*]] = arith.addi %[[muli]], %[[muli_1]] : i64
// CPU-NEXT:             %[[addi_3:.*]] = arith.addi %[[addi_2]], %[[muli_2]] : i64
// CPU-NEXT:             %[[load_1:.*]] = simt.load %[[arg_1]], %[[addi_3]] {offsets = [0, 8]} : memref<384xf32>, i64 -> vector<16xf32>
// CPU-NEXT:             scf.yield %[[carried_4]], %[[load_1]] : vector<16xf32>, vector<16xf32>
// CPU-NEXT:           }
// CPU-NEXT:           %[[load_2:.*]] = simt.load %[[arg_2]], %[[extsi]] {offsets = [0]} : memref<8xf32>, i64 -> f32
// CPU-NEXT:           %[[load_3:.*]] = simt.load %[[arg_2]], %[[extsi]] {offsets = [4]} : memref<8xf32>, i64 -> f32
// CPU-NEXT:           %[[broadcast_1:.*]] = vector.broadcast %[[load_2]] : f32 to vector<16xf32>
// CPU-NEXT:           %[[mulf:.*]] = arith.mulf %[[loop_3]], %[[broadcast_1]] : vector<16xf32>
// CPU-NEXT:           %[[broadcast_2:.*]] = vector.broadcast %[[load_3]] : f32 to vector<16xf32>
// CPU-NEXT:           %[[fma:.*]] = math.fma %[[loop_4]], %[[broadcast_2]], %[[mulf]] : vector<16xf32>
// CPU-NEXT:           %[[muli_3:.*]] = arith.muli %[[i]], %[[c256_i64]] : i64
// CPU-NEXT:           %[[muli_4:.*]] = arith.muli %[[extsi]], %[[c64_i64]] : i64
// CPU-NEXT:           %[[muli_5:.*]] = arith.muli %[[i_1]], %[[c16_i64]] : i64
// CPU-NEXT:           %[[addi_4:.*]] = arith.addi %[[muli_3]], %[[muli_4]] : i64
// CPU-NEXT:           %[[addi_5:.*]] = arith.addi %[[addi_4]], %[[muli_5]] : i64
// CPU-NEXT:           simt.store %[[fma]], %[[arg_3]], %[[addi_5]] {offsets = [0, 8]} : vector<16xf32>, memref<768xf32>, i64
// CPU-NEXT:           scf.yield %[[loop_3]], %[[loop_4]], %[[addi_1]] : vector<16xf32>, vector<16xf32>, i32
// CPU-NEXT:         }
// CPU-NEXT:       }
// CPU-NEXT:     }
// CPU-NEXT:   }
// CPU-NEXT:   func.return
// CPU-NEXT: }
// CPU-NEXT: func.func @resize(%x: !migraphx.shaped<3x2x64xf32, 128x64x1>) -> !migraphx.shaped<3x4x64xf32, 256x64x1> attributes {mixr.target = "avx2"} {
// CPU-NEXT:   %x_buffer = host.buffer %x : !migraphx.shaped<3x2x64xf32, 128x64x1> -> memref<384xf32>
// CPU-NEXT:   %out = host.alloc -> memref<768xf32>
// CPU-NEXT:   %first = host.constant {table, value = dense<[-1, 0, 0, 1]> : tensor<4xi32>} -> memref<4xi32>
// CPU-NEXT:   %weights = host.constant {table, value = dense<[
// CPU-NEXT:     [0.25, 0.75, 0.25, 0.75],
// CPU-NEXT:     [0.75, 0.25, 0.75, 0.25]]> : tensor<2x4xf32>} -> memref<8xf32>
// CPU-NEXT:   host.launch %first, %x_buffer, %weights, %out {blocks = 1, kernel = @resize_resample} : memref<4xi32>, memref<384xf32>, memref<8xf32>, memref<768xf32>
// CPU-NEXT:   %[[result:.*]] = host.result %out : memref<768xf32> -> !migraphx.shaped<3x4x64xf32, 256x64x1>
// CPU-NEXT:   func.return %[[result]] : !migraphx.shaped<3x4x64xf32, 256x64x1>
// CPU-NEXT: }

// A thread makes four columns of all four output rows. It loads the clamped source rows from
// first[0] on once, and shuffles them into the two taps of each output row. The weights are
// constants.
// GPU:      func.func private @resize_resample(%[[arg:.*]]: memref<4xi32>, %[[arg_1:.*]]: memref<384xf32>, %[[arg_2:.*]]: memref<768xf32>) attributes {mixr.target = "sm_90a", simt.threads = 128 : i64, simt.scratch_bytes = 0 : i64{{.*}}
// GPU-NEXT:   %[[c48_i32:.*]] = arith.constant 48 : i32
// GPU-NEXT:   %[[c0_i32:.*]] = arith.constant 0 : i32
// GPU-NEXT:   %[[constant:.*]] = arith.constant dense<[2.500000e-01, 7.500000e-01, 2.500000e-01, 7.500000e-01]> : vector<4xf32>
// GPU-NEXT:   %[[constant_1:.*]] = arith.constant dense<[7.500000e-01, 2.500000e-01, 7.500000e-01, 2.500000e-01]> : vector<4xf32>
// GPU-NEXT:   %[[constant_2:.*]] = arith.constant dense<[0, 1, 2, 3]> : vector<4xi32>
// GPU-NEXT:   %[[c1_i32:.*]] = arith.constant 1 : i32
// GPU-NEXT:   %[[c16_i32:.*]] = arith.constant 16 : i32
// GPU-NEXT:   %[[c128_i32:.*]] = arith.constant 128 : i32
// GPU-NEXT:   %[[c64_i32:.*]] = arith.constant 64 : i32
// GPU-NEXT:   %[[c4_i32:.*]] = arith.constant 4 : i32
// GPU-NEXT:   %[[c256_i32:.*]] = arith.constant 256 : i32
// GPU-NEXT:   simt.grid_dependency_wait
// GPU-NEXT:   %[[thread:.*]] = simt.thread_id -> i32
// GPU-NEXT:   %[[cmpi:.*]] = arith.cmpi ult, %[[thread]], %[[c48_i32]] : i32
// GPU-NEXT:   scf.if %[[cmpi]] {
// GPU-NEXT:     %[[load:.*]] = simt.load %[[arg]], %[[c0_i32]] {offsets = [0]} : memref<4xi32>, i32 -> i32
// GPU-NEXT:     %[[broadcast:.*]] = vector.broadcast %[[load]] : i32 to vector<4xi32>
// GPU-NEXT:     %[[addi:.*]] = arith.addi %[[broadcast]], %[[constant_2]] : vector<4xi32>
// GPU-NEXT:     %[[broadcast_1:.*]] = vector.broadcast %[[c0_i32]] : i32 to vector<4xi32>
// GPU-NEXT:     %[[maxsi:.*]] = arith.maxsi %[[addi]], %[[broadcast_1]] : vector<4xi32>
// GPU-NEXT:     %[[broadcast_2:.*]] = vector.broadcast %[[c1_i32]] : i32 to vector<4xi32>
// GPU-NEXT:     %[[minsi:.*]] = arith.minsi %[[maxsi]], %[[broadcast_2]] : vector<4xi32>
// GPU-NEXT:     %[[divui:.*]] = arith.divui %[[thread]], %[[c16_i32]] : i32
// GPU-NEXT:     %[[remui:.*]] = arith.remui %[[thread]], %[[c16_i32]] : i32
// GPU-NEXT:     %[[muli:.*]] = arith.muli %[[divui]], %[[c128_i32]] : i32
// GPU-NEXT:     %[[broadcast_3:.*]] = vector.broadcast %[[c64_i32]] : i32 to vector<4xi32>
// GPU-NEXT:     %[[muli_1:.*]] = arith.muli %[[minsi]], %[[broadcast_3]] : vector<4xi32>
// GPU-NEXT:     %[[muli_2:.*]] = arith.muli %[[remui]], %[[c4_i32]] : i32
// GPU-NEXT:     %[[addi_1:.*]] = arith.addi %[[muli]], %[[muli_2]] : i32
// GPU-NEXT:     %[[broadcast_4:.*]] = vector.broadcast %[[addi_1]] : i32 to vector<4xi32>
// GPU-NEXT:     %[[addi_2:.*]] = arith.addi %[[broadcast_4]], %[[muli_1]] : vector<4xi32>
// GPU-NEXT:     %[[load_1:.*]] = simt.load %[[arg_1]], %[[addi_2]] {offsets = [0, 0, 0, 0]} : memref<384xf32>, vector<4xi32> -> vector<16xf32>
// GPU-NEXT:     %[[shuffle:.*]] = vector.shuffle %[[load_1]], %[[load_1]] [0, 1, 2, 3, 4, 5, 6, 7, 4, 5, 6, 7, 8, 9, 10, 11] : vector<16xf32>, vector<16xf32>
// GPU-NEXT:     %[[shuffle_1:.*]] = vector.shuffle %[[load_1]], %[[load_1]] [4, 5, 6, 7, 8, 9, 10, 11, 8, 9, 10, 11, 12, 13, 14, 15] : vector<16xf32>, vector<16xf32>
// GPU-NEXT:     %[[shuffle_2:.*]] = vector.shuffle %[[constant]], %[[constant]] [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3] : vector<4xf32>, vector<4xf32>
// GPU-NEXT:     %[[mulf:.*]] = arith.mulf %[[shuffle]], %[[shuffle_2]] : vector<16xf32>
// GPU-NEXT:     %[[shuffle_3:.*]] = vector.shuffle %[[constant_1]], %[[constant_1]] [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3] : vector<4xf32>, vector<4xf32>
// GPU-NEXT:     %[[fma:.*]] = math.fma %[[shuffle_1]], %[[shuffle_3]], %[[mulf]] : vector<16xf32>
// GPU-NEXT:     %[[muli_3:.*]] = arith.muli %[[divui]], %[[c256_i32]] : i32
// GPU-NEXT:     %[[addi_3:.*]] = arith.addi %[[muli_3]], %[[muli_2]] : i32
// GPU-NEXT:     simt.store %[[fma]], %[[arg_2]], %[[addi_3]] {offsets = [0, 64, 128, 192]} : vector<16xf32>, memref<768xf32>, i32
// GPU-NEXT:   }
// GPU-NEXT:   func.return
// GPU-NEXT: }
// GPU-NEXT: func.func @resize(%x: !migraphx.shaped<3x2x64xf32, 128x64x1>) -> !migraphx.shaped<3x4x64xf32, 256x64x1> attributes {mixr.target = "sm_90a"} {
// GPU-NEXT:   %x_buffer = host.buffer %x : !migraphx.shaped<3x2x64xf32, 128x64x1> -> memref<384xf32>
// GPU-NEXT:   %out = host.alloc -> memref<768xf32>
// GPU-NEXT:   %first = host.constant {table, value = dense<[-1, 0, 0, 1]> : tensor<4xi32>} -> memref<4xi32>
// GPU-NEXT:   %weights = host.constant {table, value = dense<[
// GPU-NEXT:     [0.25, 0.75, 0.25, 0.75],
// GPU-NEXT:     [0.75, 0.25, 0.75, 0.25]]> : tensor<2x4xf32>} -> memref<8xf32>
// GPU-NEXT:   host.launch %first, %x_buffer, %out {blocks = 1, kernel = @resize_resample} : memref<4xi32>, memref<384xf32>, memref<768xf32>
// GPU-NEXT:   %[[result:.*]] = host.result %out : memref<768xf32> -> !migraphx.shaped<3x4x64xf32, 256x64x1>
// GPU-NEXT:   func.return %[[result]] : !migraphx.shaped<3x4x64xf32, 256x64x1>
// GPU-NEXT: }
