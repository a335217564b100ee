// RUN: mixr-opt %s -p 'fuse,schedule{target=avx2}' | filecheck %s --check-prefix=CPU
// ../update_checks.py writes the checks, and tests/e2e/test_lowered_ir.py runs these nests.

// On a CPU, a GEMM accumulates register tiles with multiply-adds.
func.func @cpu_dot(%a: !migraphx.shaped<12x32xf32, 32x1>, %b: !migraphx.shaped<32x16xf32, 16x1>)
    -> !migraphx.shaped<12x16xf32, 16x1> {
  %0 = migraphx.dot %a, %b
      : <12x32xf32, 32x1>, <32x16xf32, 16x1> -> <12x16xf32, 16x1>
  return %0 : !migraphx.shaped<12x16xf32, 16x1>
}

// Each step of k broadcasts one element from each row of the left operand, and multiplies it by a
// row of the right one.
// CPU:      func.func private @cpu_dot_contract(%[[arg:.*]]: memref<512xf32>, %[[arg_1:.*]]: memref<192xf32>, %[[arg_2:.*]]: memref<384xf32>) attributes {mixr.target = "avx2", simt.threads = 1 : i64, simt.scratch_bytes = 5888 : i64{{.*}}
// CPU-NEXT:   %[[scratch:.*]] = simt.scratch {offset = 0} -> memref<960xf32>
// CPU-NEXT:   %[[constant:.*]] = arith.constant true
// CPU-NEXT:   %[[scratch_1:.*]] = simt.scratch {offset = 3840} -> memref<512xf32>
// CPU-NEXT:   %[[c32_i64:.*]] = arith.constant 32 : i64
// CPU-NEXT:   %[[c0_i64:.*]] = arith.constant 0 : i64
// CPU-NEXT:   %[[c16_i64:.*]] = arith.constant 16 : i64
// CPU-NEXT:   %[[c1_i64:.*]] = arith.constant 1 : i64
// CPU-NEXT:   %[[c64_i64:.*]] = arith.constant 64 : i64
// CPU-NEXT:   %[[c48_i64:.*]] = arith.constant 48 : i64
// CPU-NEXT:   %[[constant_1:.*]] = arith.constant 0.000000e+00 : f32
// CPU-NEXT:   %[[c8_i64:.*]] = arith.constant 8 : i64
// CPU-NEXT:   %[[c128_i64:.*]] = arith.constant 128 : i64
// CPU-NEXT:   %[[c4_i64:.*]] = arith.constant 4 : i64
// CPU-NEXT:   simt.parallel tasks {
// CPU-NEXT:   ^bb0(%[[task:.*]]: i64):
// CPU-NEXT:     scf.for %[[i:.*]] = %[[c0_i64]] to %[[c32_i64]] step %[[c1_i64]] : i64 {
// CPU-NEXT:       %[[muli:.*]] = arith.muli %[[i]], %[[c16_i64]] : i64
// CPU-NEXT:       %[[load:.*]] = simt.load %[[arg]], %[[muli]] {offsets = [0, 8]} : memref<512xf32>, i64 -> vector<16xf32>
// CPU-NEXT:       simt.store %[[load]], %[[scratch_1]], %[[muli]] {offsets = [0, 8]} : vector<16xf32>, memref<512xf32>, i64
// CPU-NEXT:     }
// CPU-NEXT:     scf.if %[[constant]] {
// CPU-NEXT:       %[[muli_1:.*]] = arith.muli %[[task]], %[[c64_i64]] : i64
// CPU-NEXT:       simt.prefetch %[[arg_1]], %[[muli_1]] : memref<192xf32>, i64
// CPU-NEXT:       %[[addi:.*]] = arith.addi %[[muli_1]], %[[c16_i64]] : i64
// CPU-NEXT:       simt.prefetch %[[arg_1]], %[[addi]] : memref<192xf32>, i64
// CPU-NEXT:       %[[addi_1:.*]] = arith.addi %[[muli_1]], %[[c32_i64]] : i64
// CPU-NEXT:       simt.prefetch %[[arg_1]], %[[addi_1]] : memref<192xf32>, i64
// CPU-NEXT:       %[[addi_2:.*]] = arith.addi %[[muli_1]], %[[c48_i64]] : i64
// CPU-NEXT:       simt.prefetch %[[arg_1]], %[[addi_2]] : memref<192xf32>, i64
// CPU-NEXT:     }
// CPU-NEXT:     %[[broadcast:.*]] = vector.broadcast %[[constant_1]] : f32 to vector<8xf32>
// CPU-NEXT:     %[[loop:.*]], %[[loop_1:.*]], %[[loop_2:.*]], %[[loop_3:.*]], %[[loop_4:.*]], %[[loop_5:.*]], %[[loop_6:.*]], %[[loop_7:.*]] = scf.for %[[i_1:.*]] = %[[c0_i64]] to %[[c8_i64]] step %[[c1_i64]] iter_args(%[[carried:.*]] = %[[broadcast]], %[[carried_1:.*]] = %[[broadcast]], %[[carried_2:.*]] = %[[broadcast]], %[[carried_3:.*]] = %[[broadcast]], %[[carried_4:.*]] = %[[broadcast]], %[[carried_5:.*]] = %[[broadcast]], %[[carried_6:.*]] = %[[broadcast]], %[[carried_7:.*]] = %[[broadcast]]) -> (vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>) : i64 {
// CPU-NEXT:       %[[muli_2:.*]] = arith.muli %[[i_1]], %[[c64_i64]] : i64
// CPU-NEXT:       %[[load_1:.*]] = simt.load %[[scratch_1]], %[[muli_2]] {offsets = [0]} : memref<512xf32>, i64 -> vector<8xf32>
// CPU-NEXT:       %[[load_2:.*]] = simt.load %[[scratch_1]], %[[muli_2]] {offsets = [8]} : memref<512xf32>, i64 -> vector<8xf32>
// CPU-NEXT:       %[[muli_3:.*]] = arith.muli %[[task]], %[[c128_i64]] : i64
// CPU-NEXT:       %[[muli_4:.*]] = arith.muli %[[i_1]], %[[c4_i64]] : i64
// CPU-NEXT:       %[[addi_3:.*]] = arith.addi %[[muli_3]], %[[muli_4]] : i64
// CPU-NEXT:       %[[load_3:.*]] = simt.load %[[arg_2]], %[[addi_3]] {offsets = [0]} : memref<384xf32>, i64 -> f32
// CPU-NEXT:       %[[broadcast_1:.*]] = vector.broadcast %[[load_3]] : f32 to vector<8xf32>
// CPU-NEXT:       %[[fma:.*]] = math.fma %[[broadcast_1]], %[[load_1]], %[[carried]] : vector<8xf32>
// CPU-NEXT:       %[[fma_1:.*]] = math.fma %[[broadcast_1]], %[[load_2]], %[[carried_1]] : vector<8xf32>
// CPU-NEXT:       %[[load_4:.*]] = simt.load %[[arg_2]], %[[addi_3]] {offsets = [32]} : memref<384xf32>, i64 -> f32
// CPU-NEXT:       %[[broadcast_2:.*]] = vector.broadcast %[[load_4]] : f32 to vector<8xf32>
// CPU-NEXT:       %[[fma_2:.*]] = math.fma %[[broadcast_2]], %[[load_1]], %[[carried_2]] : vector<8xf32>
// CPU-NEXT:       %[[fma_3:.*]] = math.fma %[[broadcast_2]], %[[load_2]], %[[carried_3]] : vector<8xf32>
// CPU-NEXT:       %[[load_5:.*]] = simt.load %[[arg_2]], %[[addi_3]] {offsets = [64]} : memref<384xf32>, i64 -> f32
// CPU-NEXT:       %[[broadcast_3:.*]] = vector.broadcast %[[load_5]] : f32 to vector<8xf32>
// CPU-NEXT:       %[[fma_4:.*]] = math.fma %[[broadcast_3]], %[[load_1]], %[[carried_4]] : vector<8xf32>
// CPU-NEXT:       %[[fma_5:.*]] = math.fma %[[broadcast_3]], %[[load_2]], %[[carried_5]] : vector<8xf32>
// CPU-NEXT:       %[[load_6:.*]] = simt.load %[[arg_2]], %[[addi_3]] {offsets = [96]} : memref<384xf32>, i64 -> f32
// CPU-NEXT:       %[[broadcast_4:.*]] = vector.broadcast %[[load_6]] : f32 to vector<8xf32>
// CPU-NEXT:       %[[fma_6:.*]] = math.fma %[[broadcast_4]], %[[load_1]], %[[carried_6]] : vector<8xf32>
// CPU-NEXT:       %[[fma_7:.*]] = math.fma %[[broadcast_4]], %[[load_2]], %[[carried_7]] : vector<8xf32>
// CPU-NEXT:       %[[load_7:.*]] = simt.load %[[scratch_1]], %[[muli_2]] {offsets = [16]} : memref<512xf32>, i64 -> vector<8xf32>
// CPU-NEXT:       %[[load_8:.*]] = simt.load %[[scratch_1]], %[[muli_2]] {offsets = [24]} : memref<512xf32>, i64 -> vector<8xf32>
// CPU-NEXT:       %[[load_9:.*]] = simt.load %[[arg_2]], %[[addi_3]] {offsets = [1]} : memref<384xf32>, i64 -> f32
// CPU-NEXT:       %[[broadcast_5:.*]] = vector.broadcast %[[load_9]] : f32 to vector<8xf32>
// CPU-NEXT:       %[[fma_8:.*]] = math.fma %[[broadcast_5]], %[[load_7]], %[[fma]] : vector<8xf32>
// CPU-NEXT:       %[[fma_9:.*]] = math.fma %[[broadcast_5]], %[[load_8]], %[[fma_1]] : vector<8xf32>
// CPU-NEXT:       %[[load_10:.*]] = simt.load %[[arg_2]], %[[addi_3]] {offsets = [33]} : memref<384xf32>, i64 -> f32
// CPU-NEXT:       %[[broadcast_6:.*]] = vector.broadcast %[[load_10]] : f32 to vector<8xf32>
// CPU-NEXT:       %[[fma_10:.*]] = math.fma %[[broadcast_6]], %[[load_7]], %[[fma_2]] : vector<8xf32>
// CPU-NEXT:       %[[fma_11:.*]] = math.fma %[[broadcast_6]], %[[load_8]], %[[fma_3]] : vector<8xf32>
// CPU-NEXT:       %[[load_11:.*]] = simt.load %[[arg_2]], %[[addi_3]] {offsets = [65]} : memref<384xf32>, i64 -> f32
// CPU-NEXT:       %[[broadcast_7:.*]] = vector.broadcast %[[load_11]] : f32 to vector<8xf32>
// CPU-NEXT:       %[[fma_12:.*]] = math.fma %[[broadcast_7]], %[[load_7]], %[[fma_4]] : vector<8xf32>
// CPU-NEXT:       %[[fma_13:.*]] = math.fma %[[broadcast_7]], %[[load_8]], %[[fma_5]] : vector<8xf32>
// CPU-NEXT:       %[[load_12:.*]] = simt.load %[[arg_2]], %[[addi_3]] {offsets = [97]} : memref<384xf32>, i64 -> f32
// CPU-NEXT:       %[[broadcast_8:.*]] = vector.broadcast %[[load_12]] : f32 to vector<8xf32>
// CPU-NEXT:       %[[fma_14:.*]] = math.fma %[[broadcast_8]], %[[load_7]], %[[fma_6]] : vector<8xf32>
// CPU-NEXT:       %[[fma_15:.*]] = math.fma %[[broadcast_8]], %[[load_8]], %[[fma_7]] : vector<8xf32>
// CPU-NEXT:       %[[load_13:.*]] = simt.load %[[scratch_1]], %[[muli_2]] {offsets = [32]} : memref<512xf32>, i64 -> vector<8xf32>
// CPU-NEXT:       %[[load_14:.*]] = simt.load %[[scratch_1]], %[[muli_2]] {offsets = [40]} : memref<512xf32>, i64 -> vector<8xf32>
// CPU-NEXT:       %[[load_15:.*]] = simt.load %[[arg_2]], %[[addi_3]] {offsets = [2]} : memref<384xf32>, i64 -> f32
// CPU-NEXT:       %[[broadcast_9:.*]] = vector.broadcast %[[load_15]] : f32 to vector<8xf32>
// CPU-NEXT:       %[[fma_16:.*]] = math.fma %[[broadcast_9]], %[[load_13]], %[[fma_8]] : vector<8xf32>
// CPU-NEXT:       %[[fma_17:.*]] = math.fma %[[broadcast_9]], %[[load_14]], %[[fma_9]] : vector<8xf32>
// CPU-NEXT:       %[[load_16:.*]] = simt.load %[[arg_2]], %[[addi_3]] {offsets = [34]} : memref<384xf32>, i64 -> f32
// CPU-NEXT:       %[[broadcast_10:.*]] = vector.broadcast %[[load_16]] : f32 to vector<8xf32>
// CPU-NEXT:       %[[fma_18:.*]] = math.fma %[[broadcast_10]], %[[load_13]], %[[fma_10]] : vector<8xf32>
// CPU-NEXT:       %[[fma_19:.*]] = math.fma %[[broadcast_10]], %[[load_14]], %[[fma_11]] : vector<8xf32>
// CPU-NEXT:       %[[load_17:.*]] = simt.load %[[arg_2]], %[[addi_3]] {offsets = [66]} : memref<384xf32>, i64 -> f32
// CPU-NEXT:       %[[broadcast_11:.*]] = vector.broadcast %[[load_17]] : f32 to vector<8xf32>
// CPU-NEXT:       %[[fma_20:.*]] = math.fma %[[broadcast_11]], %[[load_13]], %[[fma_12]] : vector<8xf32>
// CPU-NEXT:       %[[fma_21:.*]] = math.fma %[[broadcast_11]], %[[load_14]], %[[fma_13]] : vector<8xf32>
// CPU-NEXT:       %[[load_18:.*]] = simt.load %[[arg_2]], %[[addi_3]] {offsets = [98]} : memref<384xf32>, i64 -> f32
// CPU-NEXT:       %[[broadcast_12:.*]] = vector.broadcast %[[load_18]] : f32 to vector<8xf32>
// CPU-NEXT:       %[[fma_22:.*]] = math.fma %[[broadcast_12]], %[[load_13]], %[[fma_14]] : vector<8xf32>
// CPU-NEXT:       %[[fma_23:.*]] = math.fma %[[broadcast_12]], %[[load_14]], %[[fma_15]] : vector<8xf32>
// CPU-NEXT:       %[[load_19:.*]] = simt.load %[[scratch_1]], %[[muli_2]] {offsets = [48]} : memref<512xf32>, i64 -> vector<8xf32>
// CPU-NEXT:       %[[load_20:.*]] = simt.load %[[scratch_1]], %[[muli_2]] {offsets = [56]} : memref<512xf32>, i64 -> vector<8xf32>
// CPU-NEXT:       %[[load_21:.*]] = simt.load %[[arg_2]], %[[addi_3]] {offsets = [3]} : memref<384xf32>, i64 -> f32
// CPU-NEXT:       %[[broadcast_13:.*]] = vector.broadcast %[[load_21]] : f32 to vector<8xf32>
// CPU-NEXT:       %[[fma_24:.*]] = math.fma %[[broadcast_13]], %[[load_19]], %[[fma_16]] : vector<8xf32>
// CPU-NEXT:       %[[fma_25:.*]] = math.fma %[[broadcast_13]], %[[load_20]], %[[fma_17]] : vector<8xf32>
// CPU-NEXT:       %[[load_22:.*]] = simt.load %[[arg_2]], %[[addi_3]] {offsets = [35]} : memref<384xf32>, i64 -> f32
// CPU-NEXT:       %[[broadcast_14:.*]] = vector.broadcast %[[load_22]] : f32 to vector<8xf32>
// CPU-NEXT:       %[[fma_26:.*]] = math.fma %[[broadcast_14]], %[[load_19]], %[[fma_18]] : vector<8xf32>
// CPU-NEXT:       %[[fma_27:.*]] = math.fma %[[broadcast_14]], %[[load_20]], %[[fma_19]] : vector<8xf32>
// CPU-NEXT:       %[[load_23:.*]] = simt.load %[[arg_2]], %[[addi_3]] {offsets = [67]} : memref<384xf32>, i64 -> f32
// CPU-NEXT:       %[[broadcast_15:.*]] = vector.broadcast %[[load_23]] : f32 to vector<8xf32>
// CPU-NEXT:       %[[fma_28:.*]] = math.fma %[[broadcast_15]], %[[load_19]], %[[fma_20]] : vector<8xf32>
// CPU-NEXT:       %[[fma_29:.*]] = math.fma %[[broadcast_15]], %[[load_20]], %[[fma_21]] : vector<8xf32>
// CPU-NEXT:       %[[load_24:.*]] = simt.load %[[arg_2]], %[[addi_3]] {offsets = [99]} : memref<384xf32>, i64 -> f32
// CPU-NEXT:       %[[broadcast_16:.*]] = vector.broadcast %[[load_24]] : f32 to vector<8xf32>
// CPU-NEXT:       %[[fma_30:.*]] = math.fma %[[broadcast_16]], %[[load_19]], %[[fma_22]] : vector<8xf32>
// CPU-NEXT:       %[[fma_31:.*]] = math.fma %[[broadcast_16]], %[[load_20]], %[[fma_23]] : vector<8xf32>
// CPU-NEXT:       scf.yield %[[fma_24]], %[[fma_25]], %[[fma_26]], %[[fma_27]], %[[fma_28]], %[[fma_29]], %[[fma_30]], %[[fma_31]] : vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>
// CPU-NEXT:     }
// CPU-NEXT:     simt.store %[[loop]], %[[scratch]], %[[c0_i64]] {offsets = [0]} : vector<8xf32>, memref<960xf32>, i64
// CPU-NEXT:     simt.store %[[loop_1]], %[[scratch]], %[[c0_i64]] {offsets = [8]} : vector<8xf32>, memref<960xf32>, i64
// CPU-NEXT:     simt.store %[[loop_2]], %[[scratch]], %[[c0_i64]] {offsets = [48]} : vector<8xf32>, memref<960xf32>, i64
// CPU-NEXT:     simt.store %[[loop_3]], %[[scratch]], %[[c0_i64]] {offsets = [56]} : vector<8xf32>, memref<960xf32>, i64
// CPU-NEXT:     simt.store %[[loop_4]], %[[scratch]], %[[c0_i64]] {offsets = [96]} : vector<8xf32>, memref<960xf32>, i64
// CPU-NEXT:     simt.store %[[loop_5]], %[[scratch]], %[[c0_i64]] {offsets = [104]} : vector<8xf32>, memref<960xf32>, i64
// CPU-NEXT:     simt.store %[[loop_6]], %[[scratch]], %[[c0_i64]] {offsets = [144]} : vector<8xf32>, memref<960xf32>, i64
// CPU-NEXT:     simt.store %[[loop_7]], %[[scratch]], %[[c0_i64]] {offsets = [152]} : vector<8xf32>, memref<960xf32>, i64
// CPU-NEXT:     %[[addi_4:.*]] = arith.addi %[[c0_i64]], %[[c4_i64]] : i64
// CPU-NEXT:     %[[minsi:.*]] = arith.minsi %[[addi_4]], %[[c4_i64]] : i64
// CPU-NEXT:     scf.if %[[constant]] {
// CPU-NEXT:       scf.for %[[i_2:.*]] = %[[c0_i64]] to %[[minsi]] step %[[c1_i64]] : i64 {
// CPU-NEXT:         %[[muli_5:.*]] = arith.muli %[[i_2]], %[[c48_i64]] : i64
// CPU-NEXT:         %[[load_25:.*]] = simt.load %[[scratch]], %[[muli_5]] {offsets = [0, 8]} : memref<960xf32>, i64 -> vector<16xf32>
// CPU-NEXT:         %[[muli_6:.*]] = arith.muli %[[task]], %[[c64_i64]] : i64
// CPU-NEXT:         %[[muli_7:.*]] = arith.muli %[[i_2]], %[[c16_i64]] : i64
// CPU-NEXT:         %[[addi_5:.*]] = arith.addi %[[muli_6]], %[[muli_7]] : i64
// CPU-NEXT:         simt.store %[[load_25]], %[[arg_1]], %[[addi_5]] {offsets = [0, 8]} : vector<16xf32>, memref<192xf32>, i64
// CPU-NEXT:       }
// CPU-NEXT:     }
// CPU-NEXT:   }
// CPU-NEXT:   func.return
// CPU-NEXT: }
// CPU-NEXT: func.func @cpu_dot(%a: !migraphx.shaped<12x32xf32, 32x1>, %b: !migraphx.shaped<32x16xf32, 16x1>) -> !migraphx.shaped<12x16xf32, 16x1> attributes {mixr.target = "avx2"} {
// CPU-NEXT:   %a_buffer = host.buffer %a : !migraphx.shaped<12x32xf32, 32x1> -> memref<384xf32>
// CPU-NEXT:   %b_buffer = host.buffer %b : !migraphx.shaped<32x16xf32, 16x1> -> memref<512xf32>
// CPU-NEXT:   %out = host.alloc -> memref<192xf32>
// CPU-NEXT:   host.launch %b_buffer, %out, %a_buffer {blocks = 3, kernel = @cpu_dot_contract} : memref<512xf32>, memref<192xf32>, memref<384xf32>
// CPU-NEXT:   %[[result:.*]] = host.result %out : memref<192xf32> -> !migraphx.shaped<12x16xf32, 16x1>
// CPU-NEXT:   func.return %[[result]] : !migraphx.shaped<12x16xf32, 16x1>
// CPU-NEXT: }
