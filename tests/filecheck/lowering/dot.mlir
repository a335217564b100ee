// RUN: mixr-opt %s -p 'fuse,schedule{target=sm_90a}' | filecheck %s --check-prefix=SM90
// RUN: mixr-opt %s -p 'fuse,schedule{target=sm_80}' | filecheck %s --check-prefix=SM80
// RUN: mixr-opt %s -p 'fuse,schedule{target=gfx942}' | filecheck %s --check-prefix=GFX942
// ../update_checks.py writes the checks, and tests/e2e/test_lowered_ir.py runs these nests.

// One tile of 64x64 results, in f16 on the matrix instructions.
func.func @dot(%a: !migraphx.shaped<64x128xf16, 128x1>, %b: !migraphx.shaped<128x64xf16, 64x1>)
    -> !migraphx.shaped<64x64xf16, 64x1> {
  %0 = migraphx.dot %a, %b {perf_config = "v1:sm_90a:contract:block_m=64,block_n=64"}
      : <64x128xf16, 128x1>, <128x64xf16, 64x1> -> <64x64xf16, 64x1>
  return %0 : !migraphx.shaped<64x64xf16, 64x1>
}

// The block is warp specialized. One thread of the second warp group fills two stages by TMA, and
// the first warp group multiplies them with wgmma. mbarriers 0 and 1 say that a stage is full, and
// 2 and 3 that it is empty. The result leaves through a swizzled tile, by TMA.
// SM90:      func.func private @dot_contract(%[[arg:.*]]: !simt.tensor_map, %[[arg_1:.*]]: !simt.tensor_map, %[[arg_2:.*]]: !simt.tensor_map) attributes {mixr.target = "sm_90a", simt.threads = 256 : i64, simt.scratch_bytes = 49184 : i64{{.*}}
// SM90-NEXT:   %[[c32_i32:.*]] = arith.constant 32 : i32
// SM90-NEXT:   %[[scratch:.*]] = simt.scratch {offset = 0} -> memref<8192xf16>
// SM90-NEXT:   %[[scratch_1:.*]] = simt.scratch {offset = 16384} -> memref<8192xf16>
// SM90-NEXT:   %[[scratch_2:.*]] = simt.scratch {offset = 32768} -> memref<8192xf16>
// SM90-NEXT:   %[[scratch_3:.*]] = simt.scratch {offset = 49152} -> memref<4xi64>
// SM90-NEXT:   %[[c0_i32:.*]] = arith.constant 0 : i32
// SM90-NEXT:   %[[c2_i32:.*]] = arith.constant 2 : i32
// SM90-NEXT:   %[[c128_i32:.*]] = arith.constant 128 : i32
// SM90-NEXT:   %[[c4_i32:.*]] = arith.constant 4 : i32
// SM90-NEXT:   %[[c3_i32:.*]] = arith.constant 3 : i32
// SM90-NEXT:   %[[c1_i32:.*]] = arith.constant 1 : i32
// SM90-NEXT:   %[[cm1_i32:.*]] = arith.constant -1 : i32
// SM90-NEXT:   %[[constant:.*]] = arith.constant true
// SM90-NEXT:   %[[c4096_i32:.*]] = arith.constant 4096 : i32
// SM90-NEXT:   %[[c64_i32:.*]] = arith.constant 64 : i32
// SM90-NEXT:   %[[constant_1:.*]] = arith.constant 0.000000e+00 : f32
// SM90-NEXT:   %[[c8_i32:.*]] = arith.constant 8 : i32
// SM90-NEXT:   %[[c16_i32:.*]] = arith.constant 16 : i32
// SM90-NEXT:   %[[c2048_i32:.*]] = arith.constant 2048 : i32
// SM90-NEXT:   %[[c6_i32:.*]] = arith.constant 6 : i32
// SM90-NEXT:   %[[thread:.*]] = simt.thread_id -> i32
// SM90-NEXT:   %[[divui:.*]] = arith.divui %[[thread]], %[[c32_i32]] : i32
// SM90-NEXT:   %[[read_first_lane:.*]] = simt.read_first_lane %[[divui]] : i32 -> i32
// SM90-NEXT:   %[[cmpi:.*]] = arith.cmpi slt, %[[thread]], %[[c2_i32]] : i32
// SM90-NEXT:   scf.if %[[cmpi]] {
// SM90-NEXT:     simt.mbarrier_init %[[scratch_3]], %[[thread]] {arrivals = 1} : memref<4xi64>, i32
// SM90-NEXT:   }
// SM90-NEXT:   scf.if %[[cmpi]] {
// SM90-NEXT:     %[[addi:.*]] = arith.addi %[[thread]], %[[c2_i32]] : i32
// SM90-NEXT:     simt.mbarrier_init %[[scratch_3]], %[[addi]] {arrivals = 4} : memref<4xi64>, i32
// SM90-NEXT:   }
// SM90-NEXT:   simt.proxy_fence
// SM90-NEXT:   %[[cmpi_1:.*]] = arith.cmpi eq, %[[thread]], %[[c128_i32]] : i32
// SM90-NEXT:   scf.if %[[cmpi_1]] {
// SM90-NEXT:     simt.tma_prefetch %[[arg]] : !simt.tensor_map
// SM90-NEXT:     simt.tma_prefetch %[[arg_1]] : !simt.tensor_map
// SM90-NEXT:     simt.tma_prefetch %[[arg_2]] : !simt.tensor_map
// SM90-NEXT:   }
// SM90-NEXT:   simt.grid_dependency_wait
// SM90-NEXT:   simt.barrier %[[c0_i32]] {threads = 256} : i32
// SM90-NEXT:   %[[cmpi_2:.*]] = arith.cmpi sge, %[[read_first_lane]], %[[c4_i32]] : i32
// SM90-NEXT:   scf.if %[[cmpi_2]] {
// SM90-NEXT:     %[[cmpi_3:.*]] = arith.cmpi eq, %[[read_first_lane]], %[[c4_i32]] : i32
// SM90-NEXT:     scf.if %[[cmpi_3]] {
// SM90-NEXT:       %[[elect:.*]] = simt.elect -> i1
// SM90-NEXT:       scf.if %[[elect]] {
// SM90-NEXT:         %[[loop:.*]] = scf.for %[[i:.*]] = %[[c0_i32]] to %[[c2_i32]] step %[[c1_i32]] iter_args(%[[carried:.*]] = %[[c0_i32]]) -> (i32) : i32 {
// SM90-NEXT:           %[[cmpi_4:.*]] = arith.cmpi eq, %[[carried]], %[[c3_i32]] : i32
// SM90-NEXT:           %[[addi_1:.*]] = arith.addi %[[carried]], %[[c1_i32]] : i32
// SM90-NEXT:           %[[select:.*]] = arith.select %[[cmpi_4]], %[[c0_i32]], %[[addi_1]] : i32
// SM90-NEXT:           %[[cmpi_5:.*]] = arith.cmpi sge, %[[carried]], %[[c2_i32]] : i32
// SM90-NEXT:           %[[extui:.*]] = arith.extui %[[cmpi_5]] : i1 to i32
// SM90-NEXT:           %[[muli:.*]] = arith.muli %[[extui]], %[[c2_i32]] : i32
// SM90-NEXT:           %[[subi:.*]] = arith.subi %[[carried]], %[[muli]] : i32
// SM90-NEXT:           %[[addi_2:.*]] = arith.addi %[[subi]], %[[c2_i32]] : i32
// SM90-NEXT:           %[[muli_1:.*]] = arith.muli %[[extui]], %[[cm1_i32]] : i32
// SM90-NEXT:           %[[addi_3:.*]] = arith.addi %[[muli_1]], %[[c1_i32]] : i32
// SM90-NEXT:           simt.mbarrier_wait %[[scratch_3]], %[[addi_2]], %[[addi_3]] : memref<4xi64>, i32, i32
// SM90-NEXT:           simt.mbarrier_arrive %[[scratch_3]], %[[subi]], %[[constant]] {expect_bytes = 16384} : memref<4xi64>, i32, i1
// SM90-NEXT:           %[[muli_2:.*]] = arith.muli %[[subi]], %[[c4096_i32]] : i32
// SM90-NEXT:           %[[muli_3:.*]] = arith.muli %[[i]], %[[c64_i32]] : i32
// SM90-NEXT:           simt.tma_load %[[constant]], %[[arg]], %[[scratch]], %[[muli_2]], %[[scratch_3]], %[[subi]], %[[muli_3]], %[[c0_i32]], %[[c0_i32]] : i1, !simt.tensor_map, memref<8192xf16>, i32, memref<4xi64>, i32, i32, i32, i32
// SM90-NEXT:           simt.tma_load %[[constant]], %[[arg_1]], %[[scratch_1]], %[[muli_2]], %[[scratch_3]], %[[subi]], %[[c0_i32]], %[[muli_3]], %[[c0_i32]] : i1, !simt.tensor_map, memref<8192xf16>, i32, memref<4xi64>, i32, i32, i32, i32
// SM90-NEXT:           scf.yield %[[select]] : i32
// SM90-NEXT:         }
// SM90-NEXT:       }
// SM90-NEXT:     }
// SM90-NEXT:   } else {
// SM90-NEXT:     %[[broadcast:.*]] = vector.broadcast %[[constant_1]] : f32 to vector<32xf32>
// SM90-NEXT:     %[[loop_1:.*]], %[[loop_2:.*]], %[[loop_3:.*]] = scf.for %[[i_1:.*]] = %[[c0_i32]] to %[[c2_i32]] step %[[c1_i32]] iter_args(%[[carried_1:.*]] = %[[broadcast]], %[[carried_2:.*]] = %[[c0_i32]], %[[carried_3:.*]] = %[[c0_i32]]) -> (vector<32xf32>, i32, i32) : i32 {
// SM90-NEXT:       %[[cmpi_6:.*]] = arith.cmpi eq, %[[carried_3]], %[[c3_i32]] : i32
// SM90-NEXT:       %[[addi_4:.*]] = arith.addi %[[carried_3]], %[[c1_i32]] : i32
// SM90-NEXT:       %[[select_1:.*]] = arith.select %[[cmpi_6]], %[[c0_i32]], %[[addi_4]] : i32
// SM90-NEXT:       %[[cmpi_7:.*]] = arith.cmpi sge, %[[carried_3]], %[[c2_i32]] : i32
// SM90-NEXT:       %[[extui_1:.*]] = arith.extui %[[cmpi_7]] : i1 to i32
// SM90-NEXT:       %[[muli_4:.*]] = arith.muli %[[extui_1]], %[[c2_i32]] : i32
// SM90-NEXT:       %[[subi_1:.*]] = arith.subi %[[carried_3]], %[[muli_4]] : i32
// SM90-NEXT:       simt.mbarrier_wait %[[scratch_3]], %[[subi_1]], %[[extui_1]] : memref<4xi64>, i32, i32
// SM90-NEXT:       %[[wgmma_fence:.*]] = simt.wgmma_fence %[[carried_1]] : vector<32xf32> -> vector<32xf32>
// SM90-NEXT:       %[[muli_5:.*]] = arith.muli %[[subi_1]], %[[c4096_i32]] : i32
// SM90-NEXT:       %[[wgmma_descriptor:.*]] = simt.wgmma_descriptor %[[scratch]], %[[muli_5]] {leading_byte_offset = 0, offset = 0} : memref<8192xf16>, i32 -> i64
// SM90-NEXT:       %[[wgmma_descriptor_1:.*]] = simt.wgmma_descriptor %[[scratch_1]], %[[muli_5]] {leading_byte_offset = 8192, offset = 0} : memref<8192xf16>, i32 -> i64
// SM90-NEXT:       %[[wgmma:.*]] = simt.wgmma %[[wgmma_descriptor]], %[[wgmma_descriptor_1]], %[[wgmma_fence]] {input_type = f16, transpose_b} : i64, i64, vector<32xf32> -> vector<32xf32>
// SM90-NEXT:       %[[wgmma_descriptor_2:.*]] = simt.wgmma_descriptor %[[scratch]], %[[muli_5]] {leading_byte_offset = 0, offset = 32} : memref<8192xf16>, i32 -> i64
// SM90-NEXT:       %[[wgmma_descriptor_3:.*]] = simt.wgmma_descriptor %[[scratch_1]], %[[muli_5]] {leading_byte_offset = 8192, offset = 2048} : memref<8192xf16>, i32 -> i64
// SM90-NEXT:       %[[wgmma_1:.*]] = simt.wgmma %[[wgmma_descriptor_2]], %[[wgmma_descriptor_3]], %[[wgmma]] {input_type = f16, transpose_b} : i64, i64, vector<32xf32> -> vector<32xf32>
// SM90-NEXT:       %[[wgmma_descriptor_4:.*]] = simt.wgmma_descriptor %[[scratch]], %[[muli_5]] {leading_byte_offset = 0, offset = 64} : memref<8192xf16>, i32 -> i64
// SM90-NEXT:       %[[wgmma_descriptor_5:.*]] = simt.wgmma_descriptor %[[scratch_1]], %[[muli_5]] {leading_byte_offset = 8192, offset = 4096} : memref<8192xf16>, i32 -> i64
// SM90-NEXT:       %[[wgmma_2:.*]] = simt.wgmma %[[wgmma_descriptor_4]], %[[wgmma_descriptor_5]], %[[wgmma_1]] {input_type = f16, transpose_b} : i64, i64, vector<32xf32> -> vector<32xf32>
// SM90-NEXT:       %[[wgmma_descriptor_6:.*]] = simt.wgmma_descriptor %[[scratch]], %[[muli_5]] {leading_byte_offset = 0, offset = 96} : memref<8192xf16>, i32 -> i64
// SM90-NEXT:       %[[wgmma_descriptor_7:.*]] = simt.wgmma_descriptor %[[scratch_1]], %[[muli_5]] {leading_byte_offset = 8192, offset = 6144} : memref<8192xf16>, i32 -> i64
// SM90-NEXT:       %[[wgmma_3:.*]] = simt.wgmma %[[wgmma_descriptor_6]], %[[wgmma_descriptor_7]], %[[wgmma_2]] {input_type = f16, transpose_b} : i64, i64, vector<32xf32> -> vector<32xf32>
// SM90-NEXT:       simt.wgmma_commit
// SM90-NEXT:       simt.wgmma_wait () {pending = 1}
// SM90-NEXT:       %[[cmpi_8:.*]] = arith.cmpi sgt, %[[i_1]], %[[c0_i32]] : i32
// SM90-NEXT:       %[[remui:.*]] = arith.remui %[[thread]], %[[c32_i32]] : i32
// SM90-NEXT:       %[[cmpi_9:.*]] = arith.cmpi slt, %[[remui]], %[[c1_i32]] : i32
// SM90-NEXT:       %[[andi:.*]] = arith.andi %[[cmpi_9]], %[[cmpi_8]] : i1
// SM90-NEXT:       %[[addi_5:.*]] = arith.addi %[[carried_2]], %[[c2_i32]] : i32
// SM90-NEXT:       simt.mbarrier_arrive %[[scratch_3]], %[[addi_5]], %[[andi]] : memref<4xi64>, i32, i1
// SM90-NEXT:       scf.yield %[[wgmma_3]], %[[subi_1]], %[[select_1]] : vector<32xf32>, i32, i32
// SM90-NEXT:     }
// SM90-NEXT:     %[[wgmma_wait:.*]] = simt.wgmma_wait %[[loop_1]] {pending = 0} : vector<32xf32> -> vector<32xf32>
// SM90-NEXT:     %[[remui_1:.*]] = arith.remui %[[thread]], %[[c32_i32]] : i32
// SM90-NEXT:     %[[cmpi_10:.*]] = arith.cmpi slt, %[[remui_1]], %[[c1_i32]] : i32
// SM90-NEXT:     %[[addi_6:.*]] = arith.addi %[[loop_2]], %[[c2_i32]] : i32
// SM90-NEXT:     simt.mbarrier_arrive %[[scratch_3]], %[[addi_6]], %[[cmpi_10]] : memref<4xi64>, i32, i1
// SM90-NEXT:     %[[truncf:.*]] = arith.truncf %[[wgmma_wait]] : vector<32xf32> to vector<32xf16>
// SM90-NEXT:     simt.tma_wait {pending = 0}
// SM90-NEXT:     simt.sync_warp
// SM90-NEXT:     %[[remui_2:.*]] = arith.remui %[[thread]], %[[c8_i32]] : i32
// SM90-NEXT:     %[[divui_1:.*]] = arith.divui %[[thread]], %[[c16_i32]] : i32
// SM90-NEXT:     %[[remui_3:.*]] = arith.remui %[[divui_1]], %[[c2_i32]] : i32
// SM90-NEXT:     %[[xori:.*]] = arith.xori %[[remui_3]], %[[remui_2]] : i32
// SM90-NEXT:     %[[shuffle:.*]] = vector.shuffle %[[truncf]], %[[truncf]] [0, 1, 2, 3, 4, 5, 6, 7] : vector<32xf16>, vector<32xf16>
// SM90-NEXT:     %[[remui_4:.*]] = arith.remui %[[thread]], %[[c16_i32]] : i32
// SM90-NEXT:     %[[muli_6:.*]] = arith.muli %[[read_first_lane]], %[[c2048_i32]] : i32
// SM90-NEXT:     %[[muli_7:.*]] = arith.muli %[[remui_4]], %[[c64_i32]] : i32
// SM90-NEXT:     %[[muli_8:.*]] = arith.muli %[[xori]], %[[c8_i32]] : i32
// SM90-NEXT:     %[[addi_7:.*]] = arith.addi %[[muli_6]], %[[muli_7]] : i32
// SM90-NEXT:     %[[addi_8:.*]] = arith.addi %[[addi_7]], %[[muli_8]] : i32
// SM90-NEXT:     simt.store_matrix %[[shuffle]], %[[scratch_2]], %[[addi_8]] : vector<8xf16>, memref<8192xf16>, i32
// SM90-NEXT:     %[[addi_9:.*]] = arith.addi %[[remui_3]], %[[c2_i32]] : i32
// SM90-NEXT:     %[[xori_1:.*]] = arith.xori %[[addi_9]], %[[remui_2]] : i32
// SM90-NEXT:     %[[shuffle_1:.*]] = vector.shuffle %[[truncf]], %[[truncf]] [8, 9, 10, 11, 12, 13, 14, 15] : vector<32xf16>, vector<32xf16>
// SM90-NEXT:     %[[muli_9:.*]] = arith.muli %[[xori_1]], %[[c8_i32]] : i32
// SM90-NEXT:     %[[addi_10:.*]] = arith.addi %[[addi_7]], %[[muli_9]] : i32
// SM90-NEXT:     simt.store_matrix %[[shuffle_1]], %[[scratch_2]], %[[addi_10]] : vector<8xf16>, memref<8192xf16>, i32
// SM90-NEXT:     %[[addi_11:.*]] = arith.addi %[[remui_3]], %[[c4_i32]] : i32
// SM90-NEXT:     %[[xori_2:.*]] = arith.xori %[[addi_11]], %[[remui_2]] : i32
// SM90-NEXT:     %[[shuffle_2:.*]] = vector.shuffle %[[truncf]], %[[truncf]] [16, 17, 18, 19, 20, 21, 22, 23] : vector<32xf16>, vector<32xf16>
// SM90-NEXT:     %[[muli_10:.*]] = arith.muli %[[xori_2]], %[[c8_i32]] : i32
// SM90-NEXT:     %[[addi_12:.*]] = arith.addi %[[addi_7]], %[[muli_10]] : i32
// SM90-NEXT:     simt.store_matrix %[[shuffle_2]], %[[scratch_2]], %[[addi_12]] : vector<8xf16>, memref<8192xf16>, i32
// SM90-NEXT:     %[[addi_13:.*]] = arith.addi %[[remui_3]], %[[c6_i32]] : i32
// SM90-NEXT:     %[[xori_3:.*]] = arith.xori %[[addi_13]], %[[remui_2]] : i32
// SM90-NEXT:     %[[shuffle_3:.*]] = vector.shuffle %[[truncf]], %[[truncf]] [24, 25, 26, 27, 28, 29, 30, 31] : vector<32xf16>, vector<32xf16>
// SM90-NEXT:     %[[muli_11:.*]] = arith.muli %[[xori_3]], %[[c8_i32]] : i32
// SM90-NEXT:     %[[addi_14:.*]] = arith.addi %[[addi_7]], %[[muli_11]] : i32
// SM90-NEXT:     simt.store_matrix %[[shuffle_3]], %[[scratch_2]], %[[addi_14]] : vector<8xf16>, memref<8192xf16>, i32
// SM90-NEXT:     simt.proxy_fence
// SM90-NEXT:     simt.sync_warp
// SM90-NEXT:     %[[elect_1:.*]] = simt.elect -> i1
// SM90-NEXT:     %[[muli_12:.*]] = arith.muli %[[read_first_lane]], %[[c16_i32]] : i32
// SM90-NEXT:     simt.tma_store %[[elect_1]], %[[arg_2]], %[[scratch_2]], %[[muli_6]], %[[c0_i32]], %[[muli_12]], %[[c0_i32]] : i1, !simt.tensor_map, memref<8192xf16>, i32, i32, i32, i32
// SM90-NEXT:     simt.tma_commit
// SM90-NEXT:     simt.tma_wait {pending = 0}
// SM90-NEXT:   }
// SM90-NEXT:   func.return
// SM90-NEXT: }
// SM90-NEXT: func.func @dot(%a: !migraphx.shaped<64x128xf16, 128x1>, %b: !migraphx.shaped<128x64xf16, 64x1>) -> !migraphx.shaped<64x64xf16, 64x1> attributes {mixr.target = "sm_90a"} {
// SM90-NEXT:   %a_buffer = host.buffer %a : !migraphx.shaped<64x128xf16, 128x1> -> memref<8192xf16>
// SM90-NEXT:   %b_buffer = host.buffer %b : !migraphx.shaped<128x64xf16, 64x1> -> memref<8192xf16>
// SM90-NEXT:   %out = host.alloc -> memref<4096xf16>
// SM90-NEXT:   %[[tensor_map:.*]] = host.tensor_map %a_buffer {box = [64, 64, 1], shape = [128, 64, 1], strides = [128, 8]} : memref<8192xf16> -> !simt.tensor_map
// SM90-NEXT:   %[[tensor_map_1:.*]] = host.tensor_map %b_buffer {box = [64, 64, 1], shape = [64, 128, 1], strides = [64, 8]} : memref<8192xf16> -> !simt.tensor_map
// SM90-NEXT:   %[[tensor_map_2:.*]] = host.tensor_map %out {box = [64, 16, 1], shape = [64, 64, 1], strides = [64, 8]} : memref<4096xf16> -> !simt.tensor_map
// SM90-NEXT:   host.launch %[[tensor_map]], %[[tensor_map_1]], %[[tensor_map_2]] {blocks = 1, kernel = @dot_contract} : !simt.tensor_map, !simt.tensor_map, !simt.tensor_map
// SM90-NEXT:   %[[result:.*]] = host.result %out : memref<4096xf16> -> !migraphx.shaped<64x64xf16, 64x1>
// SM90-NEXT:   func.return %[[result]] : !migraphx.shaped<64x64xf16, 64x1>
// SM90-NEXT: }

// In the multistage loop every warp both loads and multiplies. Tiles come by cp.async, and
// fragments by ldmatrix.
// SM80:      func.func private @dot_contract(%[[arg:.*]]: memref<8192xf16>, %[[arg_1:.*]]: memref<8192xf16>, %[[arg_2:.*]]: memref<4096xf16>) attributes {mixr.target = "sm_80", simt.threads = 32 : i64, simt.scratch_bytes = 20480 : i64{{.*}}
// SM80-NEXT:   %[[c0_i32:.*]] = arith.constant 0 : i32
// SM80-NEXT:   %[[scratch:.*]] = simt.scratch {offset = 0} -> memref<2048xf16>
// SM80-NEXT:   %[[scratch_1:.*]] = simt.scratch {offset = 4096} -> memref<8192xf16>
// SM80-NEXT:   %[[c8_i32:.*]] = arith.constant 8 : i32
// SM80-NEXT:   %[[constant:.*]] = arith.constant dense<[0, 4, 0, 4]> : vector<4xi32>
// SM80-NEXT:   %[[c4_i32:.*]] = arith.constant 4 : i32
// SM80-NEXT:   %[[c2048_i32:.*]] = arith.constant 2048 : i32
// SM80-NEXT:   %[[c128_i32:.*]] = arith.constant 128 : i32
// SM80-NEXT:   %[[c64_i32:.*]] = arith.constant 64 : i32
// SM80-NEXT:   %[[constant_1:.*]] = arith.constant dense<[0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4]> : vector<16xi32>
// SM80-NEXT:   %[[c16_i32:.*]] = arith.constant 16 : i32
// SM80-NEXT:   %[[constant_2:.*]] = arith.constant dense<[0, 1, 2, 3, 4, 5, 6, 7]> : vector<8xi32>
// SM80-NEXT:   %[[constant_3:.*]] = arith.constant 0.000000e+00 : f32
// SM80-NEXT:   %[[c2_i32:.*]] = arith.constant 2 : i32
// SM80-NEXT:   %[[c1_i32:.*]] = arith.constant 1 : i32
// SM80-NEXT:   %[[c1024_i32:.*]] = arith.constant 1024 : i32
// SM80-NEXT:   %[[c4096_i32:.*]] = arith.constant 4096 : i32
// SM80-NEXT:   %[[c6_i32:.*]] = arith.constant 6 : i32
// SM80-NEXT:   %[[c3072_i32:.*]] = arith.constant 3072 : i32
// SM80-NEXT:   %[[thread:.*]] = simt.thread_id -> i32
// SM80-NEXT:   %[[read_first_lane:.*]] = simt.read_first_lane %[[c0_i32]] : i32 -> i32
// SM80-NEXT:   %[[block:.*]] = simt.block_id -> i32
// SM80-NEXT:   %[[divui:.*]] = arith.divui %[[thread]], %[[c8_i32]] : i32
// SM80-NEXT:   %[[broadcast:.*]] = vector.broadcast %[[divui]] : i32 to vector<4xi32>
// SM80-NEXT:   %[[addi:.*]] = arith.addi %[[broadcast]], %[[constant]] : vector<4xi32>
// SM80-NEXT:   %[[remui:.*]] = arith.remui %[[thread]], %[[c8_i32]] : i32
// SM80-NEXT:   %[[broadcast_1:.*]] = vector.broadcast %[[remui]] : i32 to vector<4xi32>
// SM80-NEXT:   %[[xori:.*]] = arith.xori %[[broadcast_1]], %[[addi]] : vector<4xi32>
// SM80-NEXT:   %[[remui_1:.*]] = arith.remui %[[block]], %[[c4_i32]] : i32
// SM80-NEXT:   %[[muli:.*]] = arith.muli %[[remui_1]], %[[c2048_i32]] : i32
// SM80-NEXT:   %[[muli_1:.*]] = arith.muli %[[divui]], %[[c128_i32]] : i32
// SM80-NEXT:   %[[muli_2:.*]] = arith.muli %[[remui]], %[[c8_i32]] : i32
// SM80-NEXT:   %[[addi_1:.*]] = arith.addi %[[muli]], %[[muli_1]] : i32
// SM80-NEXT:   %[[addi_2:.*]] = arith.addi %[[addi_1]], %[[muli_2]] : i32
// SM80-NEXT:   %[[muli_3:.*]] = arith.muli %[[divui]], %[[c64_i32]] : i32
// SM80-NEXT:   %[[broadcast_2:.*]] = vector.broadcast %[[c8_i32]] : i32 to vector<4xi32>
// SM80-NEXT:   %[[muli_4:.*]] = arith.muli %[[xori]], %[[broadcast_2]] : vector<4xi32>
// SM80-NEXT:   %[[broadcast_3:.*]] = vector.broadcast %[[muli_3]] : i32 to vector<4xi32>
// SM80-NEXT:   %[[addi_3:.*]] = arith.addi %[[broadcast_3]], %[[muli_4]] : vector<4xi32>
// SM80-NEXT:   simt.async_copy %[[scratch]], %[[addi_3]], %[[arg]], %[[addi_2]] {offsets = [0, 512, 1024, 1536], tile_offsets = [0, 256, 512, 768]} : memref<2048xf16>, vector<4xi32>, memref<8192xf16>, i32
// SM80-NEXT:   %[[broadcast_4:.*]] = vector.broadcast %[[divui]] : i32 to vector<16xi32>
// SM80-NEXT:   %[[addi_4:.*]] = arith.addi %[[broadcast_4]], %[[constant_1]] : vector<16xi32>
// SM80-NEXT:   %[[broadcast_5:.*]] = vector.broadcast %[[remui]] : i32 to vector<16xi32>
// SM80-NEXT:   %[[xori_1:.*]] = arith.xori %[[broadcast_5]], %[[addi_4]] : vector<16xi32>
// SM80-NEXT:   %[[divui_1:.*]] = arith.divui %[[block]], %[[c4_i32]] : i32
// SM80-NEXT:   %[[muli_5:.*]] = arith.muli %[[divui_1]], %[[c16_i32]] : i32
// SM80-NEXT:   %[[muli_6:.*]] = arith.muli %[[thread]], %[[c8_i32]] : i32
// SM80-NEXT:   %[[addi_5:.*]] = arith.addi %[[muli_5]], %[[muli_6]] : i32
// SM80-NEXT:   %[[addi_6:.*]] = arith.addi %[[muli_5]], %[[muli_2]] : i32
// SM80-NEXT:   %[[broadcast_6:.*]] = vector.broadcast %[[addi_6]] : i32 to vector<8xi32>
// SM80-NEXT:   %[[addi_7:.*]] = arith.addi %[[broadcast_6]], %[[constant_2]] : vector<8xi32>
// SM80-NEXT:   %[[broadcast_7:.*]] = vector.broadcast %[[c64_i32]] : i32 to vector<8xi32>
// SM80-NEXT:   %[[cmpi:.*]] = arith.cmpi ult, %[[addi_7]], %[[broadcast_7]] : vector<8xi32>
// SM80-NEXT:   %[[extract:.*]] = vector.extract %[[cmpi]][0] : i1 from vector<8xi1>
// SM80-NEXT:   %[[broadcast_8:.*]] = vector.broadcast %[[c8_i32]] : i32 to vector<16xi32>
// SM80-NEXT:   %[[muli_7:.*]] = arith.muli %[[xori_1]], %[[broadcast_8]] : vector<16xi32>
// SM80-NEXT:   %[[broadcast_9:.*]] = vector.broadcast %[[muli_3]] : i32 to vector<16xi32>
// SM80-NEXT:   %[[addi_8:.*]] = arith.addi %[[broadcast_9]], %[[muli_7]] : vector<16xi32>
// SM80-NEXT:   simt.async_copy %[[scratch_1]], %[[addi_8]], %[[arg_1]], %[[addi_5]], %[[extract]] {offsets = [0, 256, 512, 768, 1024, 1280, 1536, 1792, 2048, 2304, 2560, 2816, 3072, 3328, 3584, 3840], tile_offsets = [0, 256, 512, 768, 1024, 1280, 1536, 1792, 2048, 2304, 2560, 2816, 3072, 3328, 3584, 3840]} : memref<8192xf16>, vector<16xi32>, memref<8192xf16>, i32, i1
// SM80-NEXT:   simt.async_copy_commit
// SM80-NEXT:   %[[broadcast_10:.*]] = vector.broadcast %[[constant_3]] : f32 to vector<8xf32>
// SM80-NEXT:   simt.async_copy_wait {pending = 0}
// SM80-NEXT:   simt.barrier %[[c0_i32]] {threads = 32} : i32
// SM80-NEXT:   %[[divui_2:.*]] = arith.divui %[[thread]], %[[c16_i32]] : i32
// SM80-NEXT:   %[[xori_2:.*]] = arith.xori %[[divui_2]], %[[remui]] : i32
// SM80-NEXT:   %[[remui_2:.*]] = arith.remui %[[thread]], %[[c16_i32]] : i32
// SM80-NEXT:   %[[muli_8:.*]] = arith.muli %[[remui_2]], %[[c64_i32]] : i32
// SM80-NEXT:   %[[muli_9:.*]] = arith.muli %[[xori_2]], %[[c8_i32]] : i32
// SM80-NEXT:   %[[addi_9:.*]] = arith.addi %[[muli_8]], %[[muli_9]] : i32
// SM80-NEXT:   %[[load_matrix:.*]] = simt.load_matrix %[[scratch]], %[[addi_9]] : memref<2048xf16>, i32 -> vector<8xf16>
// SM80-NEXT:   %[[shuffle:.*]] = vector.shuffle %[[load_matrix]], %[[load_matrix]] [0, 1, 4, 5, 2, 3, 6, 7] : vector<8xf16>, vector<8xf16>
// SM80-NEXT:   %[[load_matrix_1:.*]] = simt.load_matrix %[[scratch_1]], %[[addi_9]] {transposed} : memref<8192xf16>, i32 -> vector<8xf16>
// SM80-NEXT:   %[[shuffle_1:.*]] = vector.shuffle %[[load_matrix_1]], %[[load_matrix_1]] [0, 1, 2, 3, 4, 5, 6, 7] : vector<8xf16>, vector<8xf16>
// SM80-NEXT:   %[[loop:.*]], %[[loop_1:.*]], %[[loop_2:.*]] = scf.for %[[i:.*]] = %[[c0_i32]] to %[[c2_i32]] step %[[c1_i32]] iter_args(%[[carried:.*]] = %[[broadcast_10]], %[[carried_1:.*]] = %[[shuffle]], %[[carried_2:.*]] = %[[shuffle_1]]) -> (vector<8xf32>, vector<8xf16>, vector<8xf16>) : i32 {
// SM80-NEXT:     %[[addi_10:.*]] = arith.addi %[[i]], %[[c1_i32]] : i32
// SM80-NEXT:     %[[minsi:.*]] = arith.minsi %[[addi_10]], %[[c1_i32]] : i32
// SM80-NEXT:     %[[muli_10:.*]] = arith.muli %[[minsi]], %[[c64_i32]] : i32
// SM80-NEXT:     %[[addi_11:.*]] = arith.addi %[[addi_1]], %[[muli_10]] : i32
// SM80-NEXT:     %[[addi_12:.*]] = arith.addi %[[addi_11]], %[[muli_2]] : i32
// SM80-NEXT:     %[[remui_3:.*]] = arith.remui %[[addi_10]], %[[c2_i32]] : i32
// SM80-NEXT:     %[[muli_11:.*]] = arith.muli %[[remui_3]], %[[c1024_i32]] : i32
// SM80-NEXT:     %[[addi_13:.*]] = arith.addi %[[muli_11]], %[[muli_3]] : i32
// SM80-NEXT:     %[[broadcast_11:.*]] = vector.broadcast %[[addi_13]] : i32 to vector<4xi32>
// SM80-NEXT:     %[[addi_14:.*]] = arith.addi %[[broadcast_11]], %[[muli_4]] : vector<4xi32>
// SM80-NEXT:     simt.async_copy %[[scratch]], %[[addi_14]], %[[arg]], %[[addi_12]] {offsets = [0, 512, 1024, 1536], tile_offsets = [0, 256, 512, 768]} : memref<2048xf16>, vector<4xi32>, memref<8192xf16>, i32
// SM80-NEXT:     %[[muli_12:.*]] = arith.muli %[[minsi]], %[[c4096_i32]] : i32
// SM80-NEXT:     %[[addi_15:.*]] = arith.addi %[[muli_12]], %[[muli_5]] : i32
// SM80-NEXT:     %[[addi_16:.*]] = arith.addi %[[addi_15]], %[[muli_6]] : i32
// SM80-NEXT:     %[[muli_13:.*]] = arith.muli %[[remui_3]], %[[c4096_i32]] : i32
// SM80-NEXT:     %[[addi_17:.*]] = arith.addi %[[muli_13]], %[[muli_3]] : i32
// SM80-NEXT:     %[[broadcast_12:.*]] = vector.broadcast %[[addi_17]] : i32 to vector<16xi32>
// SM80-NEXT:     %[[addi_18:.*]] = arith.addi %[[broadcast_12]], %[[muli_7]] : vector<16xi32>
// SM80-NEXT:     simt.async_copy %[[scratch_1]], %[[addi_18]], %[[arg_1]], %[[addi_16]], %[[extract]] {offsets = [0, 256, 512, 768, 1024, 1280, 1536, 1792, 2048, 2304, 2560, 2816, 3072, 3328, 3584, 3840], tile_offsets = [0, 256, 512, 768, 1024, 1280, 1536, 1792, 2048, 2304, 2560, 2816, 3072, 3328, 3584, 3840]} : memref<8192xf16>, vector<16xi32>, memref<8192xf16>, i32, i1
// SM80-NEXT:     simt.async_copy_commit
// SM80-NEXT:     %[[addi_19:.*]] = arith.addi %[[divui_2]], %[[c2_i32]] : i32
// SM80-NEXT:     %[[xori_3:.*]] = arith.xori %[[addi_19]], %[[remui]] : i32
// SM80-NEXT:     %[[muli_14:.*]] = arith.muli %[[i]], %[[c1024_i32]] : i32
// SM80-NEXT:     %[[muli_15:.*]] = arith.muli %[[xori_3]], %[[c8_i32]] : i32
// SM80-NEXT:     %[[addi_20:.*]] = arith.addi %[[muli_14]], %[[muli_8]] : i32
// SM80-NEXT:     %[[addi_21:.*]] = arith.addi %[[addi_20]], %[[muli_15]] : i32
// SM80-NEXT:     %[[load_matrix_2:.*]] = simt.load_matrix %[[scratch]], %[[addi_21]] : memref<2048xf16>, i32 -> vector<8xf16>
// SM80-NEXT:     %[[shuffle_2:.*]] = vector.shuffle %[[load_matrix_2]], %[[load_matrix_2]] [0, 1, 4, 5, 2, 3, 6, 7] : vector<8xf16>, vector<8xf16>
// SM80-NEXT:     %[[muli_16:.*]] = arith.muli %[[i]], %[[c4096_i32]] : i32
// SM80-NEXT:     %[[addi_22:.*]] = arith.addi %[[muli_16]], %[[muli_8]] : i32
// SM80-NEXT:     %[[addi_23:.*]] = arith.addi %[[addi_22]], %[[muli_9]] : i32
// SM80-NEXT:     %[[addi_24:.*]] = arith.addi %[[addi_23]], %[[c1024_i32]] : i32
// SM80-NEXT:     %[[load_matrix_3:.*]] = simt.load_matrix %[[scratch_1]], %[[addi_24]] {transposed} : memref<8192xf16>, i32 -> vector<8xf16>
// SM80-NEXT:     %[[shuffle_3:.*]] = vector.shuffle %[[load_matrix_3]], %[[load_matrix_3]] [0, 1, 2, 3, 4, 5, 6, 7] : vector<8xf16>, vector<8xf16>
// SM80-NEXT:     %[[shuffle_4:.*]] = vector.shuffle %[[carried_1]], %[[carried_1]] [0, 1, 4, 5, 2, 3, 6, 7] : vector<8xf16>, vector<8xf16>
// SM80-NEXT:     %[[mma:.*]] = simt.mma %[[shuffle_4]], %[[carried_2]], %[[carried]] {instruction = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"} : vector<8xf16>, vector<8xf16>, vector<8xf32> -> vector<8xf32>
// SM80-NEXT:     %[[addi_25:.*]] = arith.addi %[[divui_2]], %[[c4_i32]] : i32
// SM80-NEXT:     %[[xori_4:.*]] = arith.xori %[[addi_25]], %[[remui]] : i32
// SM80-NEXT:     %[[muli_17:.*]] = arith.muli %[[xori_4]], %[[c8_i32]] : i32
// SM80-NEXT:     %[[addi_26:.*]] = arith.addi %[[addi_20]], %[[muli_17]] : i32
// SM80-NEXT:     %[[load_matrix_4:.*]] = simt.load_matrix %[[scratch]], %[[addi_26]] : memref<2048xf16>, i32 -> vector<8xf16>
// SM80-NEXT:     %[[shuffle_5:.*]] = vector.shuffle %[[load_matrix_4]], %[[load_matrix_4]] [0, 1, 4, 5, 2, 3, 6, 7] : vector<8xf16>, vector<8xf16>
// SM80-NEXT:     %[[addi_27:.*]] = arith.addi %[[addi_23]], %[[c2048_i32]] : i32
// SM80-NEXT:     %[[load_matrix_5:.*]] = simt.load_matrix %[[scratch_1]], %[[addi_27]] {transposed} : memref<8192xf16>, i32 -> vector<8xf16>
// SM80-NEXT:     %[[shuffle_6:.*]] = vector.shuffle %[[load_matrix_5]], %[[load_matrix_5]] [0, 1, 2, 3, 4, 5, 6, 7] : vector<8xf16>, vector<8xf16>
// SM80-NEXT:     %[[shuffle_7:.*]] = vector.shuffle %[[shuffle_2]], %[[shuffle_2]] [0, 1, 4, 5, 2, 3, 6, 7] : vector<8xf16>, vector<8xf16>
// SM80-NEXT:     %[[mma_1:.*]] = simt.mma %[[shuffle_7]], %[[shuffle_3]], %[[mma]] {instruction = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"} : vector<8xf16>, vector<8xf16>, vector<8xf32> -> vector<8xf32>
// SM80-NEXT:     %[[addi_28:.*]] = arith.addi %[[divui_2]], %[[c6_i32]] : i32
// SM80-NEXT:     %[[xori_5:.*]] = arith.xori %[[addi_28]], %[[remui]] : i32
// SM80-NEXT:     %[[muli_18:.*]] = arith.muli %[[xori_5]], %[[c8_i32]] : i32
// SM80-NEXT:     %[[addi_29:.*]] = arith.addi %[[addi_20]], %[[muli_18]] : i32
// SM80-NEXT:     %[[load_matrix_6:.*]] = simt.load_matrix %[[scratch]], %[[addi_29]] : memref<2048xf16>, i32 -> vector<8xf16>
// SM80-NEXT:     %[[shuffle_8:.*]] = vector.shuffle %[[load_matrix_6]], %[[load_matrix_6]] [0, 1, 4, 5, 2, 3, 6, 7] : vector<8xf16>, vector<8xf16>
// SM80-NEXT:     %[[addi_30:.*]] = arith.addi %[[addi_23]], %[[c3072_i32]] : i32
// SM80-NEXT:     %[[load_matrix_7:.*]] = simt.load_matrix %[[scratch_1]], %[[addi_30]] {transposed} : memref<8192xf16>, i32 -> vector<8xf16>
// SM80-NEXT:     %[[shuffle_9:.*]] = vector.shuffle %[[load_matrix_7]], %[[load_matrix_7]] [0, 1, 2, 3, 4, 5, 6, 7] : vector<8xf16>, vector<8xf16>
// SM80-NEXT:     %[[shuffle_10:.*]] = vector.shuffle %[[shuffle_5]], %[[shuffle_5]] [0, 1, 4, 5, 2, 3, 6, 7] : vector<8xf16>, vector<8xf16>
// SM80-NEXT:     %[[mma_2:.*]] = simt.mma %[[shuffle_10]], %[[shuffle_6]], %[[mma_1]] {instruction = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"} : vector<8xf16>, vector<8xf16>, vector<8xf32> -> vector<8xf32>
// SM80-NEXT:     simt.async_copy_wait {pending = 0}
// SM80-NEXT:     simt.barrier %[[c0_i32]] {threads = 32} : i32
// SM80-NEXT:     %[[addi_31:.*]] = arith.addi %[[muli_11]], %[[muli_8]] : i32
// SM80-NEXT:     %[[addi_32:.*]] = arith.addi %[[addi_31]], %[[muli_9]] : i32
// SM80-NEXT:     %[[load_matrix_8:.*]] = simt.load_matrix %[[scratch]], %[[addi_32]] : memref<2048xf16>, i32 -> vector<8xf16>
// SM80-NEXT:     %[[shuffle_11:.*]] = vector.shuffle %[[load_matrix_8]], %[[load_matrix_8]] [0, 1, 4, 5, 2, 3, 6, 7] : vector<8xf16>, vector<8xf16>
// SM80-NEXT:     %[[addi_33:.*]] = arith.addi %[[muli_13]], %[[muli_8]] : i32
// SM80-NEXT:     %[[addi_34:.*]] = arith.addi %[[addi_33]], %[[muli_9]] : i32
// SM80-NEXT:     %[[load_matrix_9:.*]] = simt.load_matrix %[[scratch_1]], %[[addi_34]] {transposed} : memref<8192xf16>, i32 -> vector<8xf16>
// SM80-NEXT:     %[[shuffle_12:.*]] = vector.shuffle %[[load_matrix_9]], %[[load_matrix_9]] [0, 1, 2, 3, 4, 5, 6, 7] : vector<8xf16>, vector<8xf16>
// SM80-NEXT:     %[[shuffle_13:.*]] = vector.shuffle %[[shuffle_8]], %[[shuffle_8]] [0, 1, 4, 5, 2, 3, 6, 7] : vector<8xf16>, vector<8xf16>
// SM80-NEXT:     %[[mma_3:.*]] = simt.mma %[[shuffle_13]], %[[shuffle_9]], %[[mma_2]] {instruction = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"} : vector<8xf16>, vector<8xf16>, vector<8xf32> -> vector<8xf32>
// SM80-NEXT:     scf.yield %[[mma_3]], %[[shuffle_11]], %[[shuffle_12]] : vector<8xf32>, vector<8xf16>, vector<8xf16>
// SM80-NEXT:   }
// SM80-NEXT:   simt.async_copy_wait {pending = 0}
// SM80-NEXT:   %[[truncf:.*]] = arith.truncf %[[loop]] : vector<8xf32> to vector<8xf16>
// SM80-NEXT:   %[[divui_3:.*]] = arith.divui %[[thread]], %[[c4_i32]] : i32
// SM80-NEXT:   %[[remui_4:.*]] = arith.remui %[[thread]], %[[c4_i32]] : i32
// SM80-NEXT:   %[[muli_19:.*]] = arith.muli %[[remui_1]], %[[c1024_i32]] : i32
// SM80-NEXT:   %[[muli_20:.*]] = arith.muli %[[divui_3]], %[[c64_i32]] : i32
// SM80-NEXT:   %[[muli_21:.*]] = arith.muli %[[remui_4]], %[[c2_i32]] : i32
// SM80-NEXT:   %[[addi_35:.*]] = arith.addi %[[muli_19]], %[[muli_20]] : i32
// SM80-NEXT:   %[[addi_36:.*]] = arith.addi %[[addi_35]], %[[muli_5]] : i32
// SM80-NEXT:   %[[addi_37:.*]] = arith.addi %[[addi_36]], %[[muli_21]] : i32
// SM80-NEXT:   %[[shuffle_14:.*]] = vector.shuffle %[[truncf]], %[[truncf]] [0, 1, 4, 5, 2, 3, 6, 7] : vector<8xf16>, vector<8xf16>
// SM80-NEXT:   simt.store %[[shuffle_14]], %[[arg_2]], %[[addi_37]] {offsets = [0, 8, 512, 520]} : vector<8xf16>, memref<4096xf16>, i32
// SM80-NEXT:   func.return
// SM80-NEXT: }
// SM80-NEXT: func.func @dot(%a: !migraphx.shaped<64x128xf16, 128x1>, %b: !migraphx.shaped<128x64xf16, 64x1>) -> !migraphx.shaped<64x64xf16, 64x1> attributes {mixr.target = "sm_80"} {
// SM80-NEXT:   %a_buffer = host.buffer %a : !migraphx.shaped<64x128xf16, 128x1> -> memref<8192xf16>
// SM80-NEXT:   %b_buffer = host.buffer %b : !migraphx.shaped<128x64xf16, 64x1> -> memref<8192xf16>
// SM80-NEXT:   %out = host.alloc -> memref<4096xf16>
// SM80-NEXT:   host.launch %a_buffer, %b_buffer, %out {blocks = 16, kernel = @dot_contract} : memref<8192xf16>, memref<8192xf16>, memref<4096xf16>
// SM80-NEXT:   %[[result:.*]] = host.result %out : memref<4096xf16> -> !migraphx.shaped<64x64xf16, 64x1>
// SM80-NEXT:   func.return %[[result]] : !migraphx.shaped<64x64xf16, 64x1>
// SM80-NEXT: }

// Without asynchronous copies, tiles go through registers into shared memory.
// GFX942:      func.func private @dot_contract(%[[arg:.*]]: memref<8192xf16>, %[[arg_1:.*]]: memref<8192xf16>, %[[arg_2:.*]]: memref<4096xf16>) attributes {mixr.target = "gfx942", simt.threads = 64 : i64, simt.scratch_bytes = 12288 : i64{{.*}}
// GFX942-NEXT:   %[[c0_i32:.*]] = arith.constant 0 : i32
// GFX942-NEXT:   %[[scratch:.*]] = simt.scratch {offset = 0} -> memref<2048xf16>
// GFX942-NEXT:   %[[scratch_1:.*]] = simt.scratch {offset = 4096} -> memref<4096xf16>
// GFX942-NEXT:   %[[constant:.*]] = arith.constant 0.000000e+00 : f32
// GFX942-NEXT:   %[[c1_i32:.*]] = arith.constant 1 : i32
// GFX942-NEXT:   %[[c4_i32:.*]] = arith.constant 4 : i32
// GFX942-NEXT:   %[[c8_i32:.*]] = arith.constant 8 : i32
// GFX942-NEXT:   %[[c2048_i32:.*]] = arith.constant 2048 : i32
// GFX942-NEXT:   %[[c128_i32:.*]] = arith.constant 128 : i32
// GFX942-NEXT:   %[[c64_i32:.*]] = arith.constant 64 : i32
// GFX942-NEXT:   %[[c4096_i32:.*]] = arith.constant 4096 : i32
// GFX942-NEXT:   %[[c512_i32:.*]] = arith.constant 512 : i32
// GFX942-NEXT:   %[[c32_i32:.*]] = arith.constant 32 : i32
// GFX942-NEXT:   %[[constant_1:.*]] = arith.constant dense<[0, 5]> : vector<2xi32>
// GFX942-NEXT:   %[[c2_i32:.*]] = arith.constant 2 : i32
// GFX942-NEXT:   %[[constant_2:.*]] = arith.constant dense<[0, 1, 2, 3]> : vector<4xi32>
// GFX942-NEXT:   %[[c5_i32:.*]] = arith.constant 5 : i32
// GFX942-NEXT:   %[[c256_i32:.*]] = arith.constant 256 : i32
// GFX942-NEXT:   %[[c16_i32:.*]] = arith.constant 16 : i32
// GFX942-NEXT:   %[[constant_3:.*]] = arith.constant dense<[0, 4]> : vector<2xi32>
// GFX942-NEXT:   %[[c1024_i32:.*]] = arith.constant 1024 : i32
// GFX942-NEXT:   %[[thread:.*]] = simt.thread_id -> i32
// GFX942-NEXT:   %[[read_first_lane:.*]] = simt.read_first_lane %[[c0_i32]] : i32 -> i32
// GFX942-NEXT:   %[[block:.*]] = simt.block_id -> i32
// GFX942-NEXT:   %[[broadcast:.*]] = vector.broadcast %[[constant]] : f32 to vector<8xf32>
// GFX942-NEXT:   %[[minsi:.*]] = arith.minsi %[[c0_i32]], %[[c1_i32]] : i32
// GFX942-NEXT:   %[[remui:.*]] = arith.remui %[[block]], %[[c4_i32]] : i32
// GFX942-NEXT:   %[[divui:.*]] = arith.divui %[[thread]], %[[c8_i32]] : i32
// GFX942-NEXT:   %[[remui_1:.*]] = arith.remui %[[thread]], %[[c8_i32]] : i32
// GFX942-NEXT:   %[[muli:.*]] = arith.muli %[[remui]], %[[c2048_i32]] : i32
// GFX942-NEXT:   %[[muli_1:.*]] = arith.muli %[[divui]], %[[c128_i32]] : i32
// GFX942-NEXT:   %[[muli_2:.*]] = arith.muli %[[minsi]], %[[c64_i32]] : i32
// GFX942-NEXT:   %[[muli_3:.*]] = arith.muli %[[remui_1]], %[[c8_i32]] : i32
// GFX942-NEXT:   %[[addi:.*]] = arith.addi %[[muli]], %[[muli_1]] : i32
// GFX942-NEXT:   %[[addi_1:.*]] = arith.addi %[[addi]], %[[muli_2]] : i32
// GFX942-NEXT:   %[[addi_2:.*]] = arith.addi %[[addi_1]], %[[muli_3]] : i32
// GFX942-NEXT:   %[[load:.*]] = simt.load %[[arg]], %[[addi_2]] {offsets = [0, 1024]} : memref<8192xf16>, i32 -> vector<16xf16>
// GFX942-NEXT:   %[[divui_1:.*]] = arith.divui %[[block]], %[[c4_i32]] : i32
// GFX942-NEXT:   %[[muli_4:.*]] = arith.muli %[[minsi]], %[[c4096_i32]] : i32
// GFX942-NEXT:   %[[muli_5:.*]] = arith.muli %[[divui]], %[[c512_i32]] : i32
// GFX942-NEXT:   %[[muli_6:.*]] = arith.muli %[[divui_1]], %[[c32_i32]] : i32
// GFX942-NEXT:   %[[muli_7:.*]] = arith.muli %[[remui_1]], %[[c4_i32]] : i32
// GFX942-NEXT:   %[[addi_3:.*]] = arith.addi %[[muli_4]], %[[muli_5]] : i32
// GFX942-NEXT:   %[[addi_4:.*]] = arith.addi %[[addi_3]], %[[muli_6]] : i32
// GFX942-NEXT:   %[[addi_5:.*]] = arith.addi %[[addi_4]], %[[muli_7]] : i32
// GFX942-NEXT:   %[[load_1:.*]] = simt.load %[[arg_1]], %[[addi_5]] {offsets = [0, 64, 128, 192, 256, 320, 384, 448]} : memref<8192xf16>, i32 -> vector<32xf16>
// GFX942-NEXT:   %[[broadcast_1:.*]] = vector.broadcast %[[divui]] : i32 to vector<2xi32>
// GFX942-NEXT:   %[[xori:.*]] = arith.xori %[[broadcast_1]], %[[constant_1]] : vector<2xi32>
// GFX942-NEXT:   %[[broadcast_2:.*]] = vector.broadcast %[[remui_1]] : i32 to vector<2xi32>
// GFX942-NEXT:   %[[xori_1:.*]] = arith.xori %[[broadcast_2]], %[[xori]] : vector<2xi32>
// GFX942-NEXT:   %[[muli_8:.*]] = arith.muli %[[divui]], %[[c64_i32]] : i32
// GFX942-NEXT:   %[[broadcast_3:.*]] = vector.broadcast %[[c8_i32]] : i32 to vector<2xi32>
// GFX942-NEXT:   %[[muli_9:.*]] = arith.muli %[[xori_1]], %[[broadcast_3]] : vector<2xi32>
// GFX942-NEXT:   %[[broadcast_4:.*]] = vector.broadcast %[[muli_8]] : i32 to vector<2xi32>
// GFX942-NEXT:   %[[addi_6:.*]] = arith.addi %[[broadcast_4]], %[[muli_9]] : vector<2xi32>
// GFX942-NEXT:   simt.store %[[load]], %[[scratch]], %[[addi_6]] {offsets = [0, 512]} : vector<16xf16>, memref<2048xf16>, vector<2xi32>
// GFX942-NEXT:   %[[minsi_1:.*]] = arith.minsi %[[c1_i32]], %[[c1_i32]] : i32
// GFX942-NEXT:   %[[muli_10:.*]] = arith.muli %[[minsi_1]], %[[c64_i32]] : i32
// GFX942-NEXT:   %[[addi_7:.*]] = arith.addi %[[addi]], %[[muli_10]] : i32
// GFX942-NEXT:   %[[addi_8:.*]] = arith.addi %[[addi_7]], %[[muli_3]] : i32
// GFX942-NEXT:   %[[load_2:.*]] = simt.load %[[arg]], %[[addi_8]] {offsets = [0, 1024]} : memref<8192xf16>, i32 -> vector<16xf16>
// GFX942-NEXT:   simt.sched_barrier
// GFX942-NEXT:   %[[shuffle:.*]] = vector.shuffle %[[load_1]], %[[load_1]] [0, 4, 8, 12, 16, 20, 24, 28, 1, 5, 9, 13, 17, 21, 25, 29, 2, 6, 10, 14, 18, 22, 26, 30, 3, 7, 11, 15, 19, 23, 27, 31] : vector<32xf16>, vector<32xf16>
// GFX942-NEXT:   %[[remui_2:.*]] = arith.remui %[[thread]], %[[c2_i32]] : i32
// GFX942-NEXT:   %[[muli_11:.*]] = arith.muli %[[remui_2]], %[[c4_i32]] : i32
// GFX942-NEXT:   %[[broadcast_5:.*]] = vector.broadcast %[[muli_11]] : i32 to vector<4xi32>
// GFX942-NEXT:   %[[addi_9:.*]] = arith.addi %[[broadcast_5]], %[[constant_2]] : vector<4xi32>
// GFX942-NEXT:   %[[divui_2:.*]] = arith.divui %[[thread]], %[[c2_i32]] : i32
// GFX942-NEXT:   %[[remui_3:.*]] = arith.remui %[[divui_2]], %[[c2_i32]] : i32
// GFX942-NEXT:   %[[muli_12:.*]] = arith.muli %[[remui_3]], %[[c5_i32]] : i32
// GFX942-NEXT:   %[[broadcast_6:.*]] = vector.broadcast %[[muli_12]] : i32 to vector<4xi32>
// GFX942-NEXT:   %[[xori_2:.*]] = arith.xori %[[addi_9]], %[[broadcast_6]] : vector<4xi32>
// GFX942-NEXT:   %[[divui_3:.*]] = arith.divui %[[thread]], %[[c4_i32]] : i32
// GFX942-NEXT:   %[[remui_4:.*]] = arith.remui %[[divui_3]], %[[c2_i32]] : i32
// GFX942-NEXT:   %[[muli_13:.*]] = arith.muli %[[remui_4]], %[[c2_i32]] : i32
// GFX942-NEXT:   %[[broadcast_7:.*]] = vector.broadcast %[[muli_13]] : i32 to vector<4xi32>
// GFX942-NEXT:   %[[xori_3:.*]] = arith.xori %[[xori_2]], %[[broadcast_7]] : vector<4xi32>
// GFX942-NEXT:   %[[broadcast_8:.*]] = vector.broadcast %[[divui]] : i32 to vector<4xi32>
// GFX942-NEXT:   %[[xori_4:.*]] = arith.xori %[[broadcast_8]], %[[xori_3]] : vector<4xi32>
// GFX942-NEXT:   %[[muli_14:.*]] = arith.muli %[[remui_1]], %[[c256_i32]] : i32
// GFX942-NEXT:   %[[broadcast_9:.*]] = vector.broadcast %[[c8_i32]] : i32 to vector<4xi32>
// GFX942-NEXT:   %[[muli_15:.*]] = arith.muli %[[xori_4]], %[[broadcast_9]] : vector<4xi32>
// GFX942-NEXT:   %[[broadcast_10:.*]] = vector.broadcast %[[muli_14]] : i32 to vector<4xi32>
// GFX942-NEXT:   %[[addi_10:.*]] = arith.addi %[[broadcast_10]], %[[muli_15]] : vector<4xi32>
// GFX942-NEXT:   simt.store %[[shuffle]], %[[scratch_1]], %[[addi_10]] {offsets = [0, 64, 128, 192]} : vector<32xf16>, memref<4096xf16>, vector<4xi32>
// GFX942-NEXT:   %[[muli_16:.*]] = arith.muli %[[minsi_1]], %[[c4096_i32]] : i32
// GFX942-NEXT:   %[[addi_11:.*]] = arith.addi %[[muli_16]], %[[muli_5]] : i32
// GFX942-NEXT:   %[[addi_12:.*]] = arith.addi %[[addi_11]], %[[muli_6]] : i32
// GFX942-NEXT:   %[[addi_13:.*]] = arith.addi %[[addi_12]], %[[muli_7]] : i32
// GFX942-NEXT:   %[[load_3:.*]] = simt.load %[[arg_1]], %[[addi_13]] {offsets = [0, 64, 128, 192, 256, 320, 384, 448]} : memref<8192xf16>, i32 -> vector<32xf16>
// GFX942-NEXT:   simt.sched_barrier
// GFX942-NEXT:   simt.barrier %[[c0_i32]] {shared_only, threads = 64} : i32
// GFX942-NEXT:   %[[remui_5:.*]] = arith.remui %[[divui]], %[[c2_i32]] : i32
// GFX942-NEXT:   %[[muli_17:.*]] = arith.muli %[[remui_5]], %[[c5_i32]] : i32
// GFX942-NEXT:   %[[xori_5:.*]] = arith.xori %[[remui_1]], %[[muli_17]] : i32
// GFX942-NEXT:   %[[divui_4:.*]] = arith.divui %[[thread]], %[[c16_i32]] : i32
// GFX942-NEXT:   %[[xori_6:.*]] = arith.xori %[[divui_4]], %[[xori_5]] : i32
// GFX942-NEXT:   %[[remui_6:.*]] = arith.remui %[[thread]], %[[c16_i32]] : i32
// GFX942-NEXT:   %[[muli_18:.*]] = arith.muli %[[remui_6]], %[[c64_i32]] : i32
// GFX942-NEXT:   %[[muli_19:.*]] = arith.muli %[[xori_6]], %[[c8_i32]] : i32
// GFX942-NEXT:   %[[addi_14:.*]] = arith.addi %[[muli_18]], %[[muli_19]] : i32
// GFX942-NEXT:   %[[load_4:.*]] = simt.load %[[scratch]], %[[addi_14]] {offsets = [0]} : memref<2048xf16>, i32 -> vector<8xf16>
// GFX942-NEXT:   %[[remui_7:.*]] = arith.remui %[[thread]], %[[c4_i32]] : i32
// GFX942-NEXT:   %[[broadcast_11:.*]] = vector.broadcast %[[remui_7]] : i32 to vector<2xi32>
// GFX942-NEXT:   %[[addi_15:.*]] = arith.addi %[[broadcast_11]], %[[constant_3]] : vector<2xi32>
// GFX942-NEXT:   %[[muli_20:.*]] = arith.muli %[[remui_4]], %[[c5_i32]] : i32
// GFX942-NEXT:   %[[broadcast_12:.*]] = vector.broadcast %[[muli_20]] : i32 to vector<2xi32>
// GFX942-NEXT:   %[[xori_7:.*]] = arith.xori %[[addi_15]], %[[broadcast_12]] : vector<2xi32>
// GFX942-NEXT:   %[[muli_21:.*]] = arith.muli %[[remui_5]], %[[c2_i32]] : i32
// GFX942-NEXT:   %[[broadcast_13:.*]] = vector.broadcast %[[muli_21]] : i32 to vector<2xi32>
// GFX942-NEXT:   %[[xori_8:.*]] = arith.xori %[[xori_7]], %[[broadcast_13]] : vector<2xi32>
// GFX942-NEXT:   %[[broadcast_14:.*]] = vector.broadcast %[[divui_4]] : i32 to vector<2xi32>
// GFX942-NEXT:   %[[xori_9:.*]] = arith.xori %[[broadcast_14]], %[[xori_8]] : vector<2xi32>
// GFX942-NEXT:   %[[remui_8:.*]] = arith.remui %[[divui_3]], %[[c4_i32]] : i32
// GFX942-NEXT:   %[[muli_22:.*]] = arith.muli %[[remui_8]], %[[c512_i32]] : i32
// GFX942-NEXT:   %[[muli_23:.*]] = arith.muli %[[remui_7]], %[[c64_i32]] : i32
// GFX942-NEXT:   %[[muli_24:.*]] = arith.muli %[[xori_9]], %[[broadcast_3]] : vector<2xi32>
// GFX942-NEXT:   %[[addi_16:.*]] = arith.addi %[[muli_22]], %[[muli_23]] : i32
// GFX942-NEXT:   %[[broadcast_15:.*]] = vector.broadcast %[[addi_16]] : i32 to vector<2xi32>
// GFX942-NEXT:   %[[addi_17:.*]] = arith.addi %[[broadcast_15]], %[[muli_24]] : vector<2xi32>
// GFX942-NEXT:   %[[load_5:.*]] = simt.load %[[scratch_1]], %[[addi_17]] {offsets = [0, 256]} : memref<4096xf16>, vector<2xi32> -> vector<16xf16>
// GFX942-NEXT:   %[[loop:.*]], %[[loop_1:.*]], %[[loop_2:.*]], %[[loop_3:.*]], %[[loop_4:.*]] = scf.for %[[i:.*]] = %[[c0_i32]] to %[[c2_i32]] step %[[c1_i32]] iter_args(%[[carried:.*]] = %[[broadcast]], %[[carried_1:.*]] = %[[load_4]], %[[carried_2:.*]] = %[[load_5]], %[[carried_3:.*]] = %[[load_2]], %[[carried_4:.*]] = %[[load_3]]) -> (vector<8xf32>, vector<8xf16>, vector<16xf16>, vector<16xf16>, vector<32xf16>) : i32 {
// GFX942-NEXT:     %[[addi_18:.*]] = arith.addi %[[divui_4]], %[[c4_i32]] : i32
// GFX942-NEXT:     %[[xori_10:.*]] = arith.xori %[[addi_18]], %[[xori_5]] : i32
// GFX942-NEXT:     %[[muli_25:.*]] = arith.muli %[[i]], %[[c1024_i32]] : i32
// GFX942-NEXT:     %[[muli_26:.*]] = arith.muli %[[xori_10]], %[[c8_i32]] : i32
// GFX942-NEXT:     %[[addi_19:.*]] = arith.addi %[[muli_25]], %[[muli_18]] : i32
// GFX942-NEXT:     %[[addi_20:.*]] = arith.addi %[[addi_19]], %[[muli_26]] : i32
// GFX942-NEXT:     %[[load_6:.*]] = simt.load %[[scratch]], %[[addi_20]] {offsets = [0]} : memref<2048xf16>, i32 -> vector<8xf16>
// GFX942-NEXT:     %[[broadcast_16:.*]] = vector.broadcast %[[addi_18]] : i32 to vector<2xi32>
// GFX942-NEXT:     %[[xori_11:.*]] = arith.xori %[[broadcast_16]], %[[xori_8]] : vector<2xi32>
// GFX942-NEXT:     %[[muli_27:.*]] = arith.muli %[[i]], %[[c2048_i32]] : i32
// GFX942-NEXT:     %[[muli_28:.*]] = arith.muli %[[xori_11]], %[[broadcast_3]] : vector<2xi32>
// GFX942-NEXT:     %[[addi_21:.*]] = arith.addi %[[muli_27]], %[[muli_22]] : i32
// GFX942-NEXT:     %[[addi_22:.*]] = arith.addi %[[addi_21]], %[[muli_23]] : i32
// GFX942-NEXT:     %[[broadcast_17:.*]] = vector.broadcast %[[addi_22]] : i32 to vector<2xi32>
// GFX942-NEXT:     %[[addi_23:.*]] = arith.addi %[[broadcast_17]], %[[muli_28]] : vector<2xi32>
// GFX942-NEXT:     %[[load_7:.*]] = simt.load %[[scratch_1]], %[[addi_23]] {offsets = [0, 256]} : memref<4096xf16>, vector<2xi32> -> vector<16xf16>
// GFX942-NEXT:     %[[addi_24:.*]] = arith.addi %[[i]], %[[c1_i32]] : i32
// GFX942-NEXT:     %[[remui_9:.*]] = arith.remui %[[addi_24]], %[[c2_i32]] : i32
// GFX942-NEXT:     %[[muli_29:.*]] = arith.muli %[[remui_9]], %[[c1024_i32]] : i32
// GFX942-NEXT:     %[[addi_25:.*]] = arith.addi %[[muli_29]], %[[muli_8]] : i32
// GFX942-NEXT:     %[[broadcast_18:.*]] = vector.broadcast %[[addi_25]] : i32 to vector<2xi32>
// GFX942-NEXT:     %[[addi_26:.*]] = arith.addi %[[broadcast_18]], %[[muli_9]] : vector<2xi32>
// GFX942-NEXT:     simt.store %[[carried_3]], %[[scratch]], %[[addi_26]] {offsets = [0, 512]} : vector<16xf16>, memref<2048xf16>, vector<2xi32>
// GFX942-NEXT:     %[[addi_27:.*]] = arith.addi %[[i]], %[[c2_i32]] : i32
// GFX942-NEXT:     %[[minsi_2:.*]] = arith.minsi %[[addi_27]], %[[c1_i32]] : i32
// GFX942-NEXT:     %[[muli_30:.*]] = arith.muli %[[minsi_2]], %[[c64_i32]] : i32
// GFX942-NEXT:     %[[addi_28:.*]] = arith.addi %[[addi]], %[[muli_30]] : i32
// GFX942-NEXT:     %[[addi_29:.*]] = arith.addi %[[addi_28]], %[[muli_3]] : i32
// GFX942-NEXT:     %[[load_8:.*]] = simt.load %[[arg]], %[[addi_29]] {offsets = [0, 1024]} : memref<8192xf16>, i32 -> vector<16xf16>
// GFX942-NEXT:     %[[shuffle_1:.*]] = vector.shuffle %[[carried_1]], %[[carried_1]] [0, 1, 2, 3] : vector<8xf16>, vector<8xf16>
// GFX942-NEXT:     %[[shuffle_2:.*]] = vector.shuffle %[[carried_2]], %[[carried_2]] [0, 1, 2, 3, 8, 9, 10, 11] : vector<16xf16>, vector<16xf16>
// GFX942-NEXT:     %[[mma:.*]] = simt.mma %[[shuffle_2]], %[[shuffle_1]], %[[carried]] {instruction = "mfma.f32.16x16x16f16"} : vector<8xf16>, vector<4xf16>, vector<8xf32> -> vector<8xf32>
// GFX942-NEXT:     %[[shuffle_3:.*]] = vector.shuffle %[[carried_1]], %[[carried_1]] [4, 5, 6, 7] : vector<8xf16>, vector<8xf16>
// GFX942-NEXT:     %[[shuffle_4:.*]] = vector.shuffle %[[carried_2]], %[[carried_2]] [4, 5, 6, 7, 12, 13, 14, 15] : vector<16xf16>, vector<16xf16>
// GFX942-NEXT:     %[[mma_1:.*]] = simt.mma %[[shuffle_4]], %[[shuffle_3]], %[[mma]] {instruction = "mfma.f32.16x16x16f16"} : vector<8xf16>, vector<4xf16>, vector<8xf32> -> vector<8xf32>
// GFX942-NEXT:     simt.sched_barrier {interleave}
// GFX942-NEXT:     %[[shuffle_5:.*]] = vector.shuffle %[[carried_4]], %[[carried_4]] [0, 4, 8, 12, 16, 20, 24, 28, 1, 5, 9, 13, 17, 21, 25, 29, 2, 6, 10, 14, 18, 22, 26, 30, 3, 7, 11, 15, 19, 23, 27, 31] : vector<32xf16>, vector<32xf16>
// GFX942-NEXT:     %[[muli_31:.*]] = arith.muli %[[remui_9]], %[[c2048_i32]] : i32
// GFX942-NEXT:     %[[addi_30:.*]] = arith.addi %[[muli_31]], %[[muli_14]] : i32
// GFX942-NEXT:     %[[broadcast_19:.*]] = vector.broadcast %[[addi_30]] : i32 to vector<4xi32>
// GFX942-NEXT:     %[[addi_31:.*]] = arith.addi %[[broadcast_19]], %[[muli_15]] : vector<4xi32>
// GFX942-NEXT:     simt.store %[[shuffle_5]], %[[scratch_1]], %[[addi_31]] {offsets = [0, 64, 128, 192]} : vector<32xf16>, memref<4096xf16>, vector<4xi32>
// GFX942-NEXT:     %[[muli_32:.*]] = arith.muli %[[minsi_2]], %[[c4096_i32]] : i32
// GFX942-NEXT:     %[[addi_32:.*]] = arith.addi %[[muli_32]], %[[muli_5]] : i32
// GFX942-NEXT:     %[[addi_33:.*]] = arith.addi %[[addi_32]], %[[muli_6]] : i32
// GFX942-NEXT:     %[[addi_34:.*]] = arith.addi %[[addi_33]], %[[muli_7]] : i32
// GFX942-NEXT:     %[[load_9:.*]] = simt.load %[[arg_1]], %[[addi_34]] {offsets = [0, 64, 128, 192, 256, 320, 384, 448]} : memref<8192xf16>, i32 -> vector<32xf16>
// GFX942-NEXT:     simt.sched_barrier
// GFX942-NEXT:     simt.barrier %[[c0_i32]] {shared_only, threads = 64} : i32
// GFX942-NEXT:     %[[addi_35:.*]] = arith.addi %[[muli_29]], %[[muli_18]] : i32
// GFX942-NEXT:     %[[addi_36:.*]] = arith.addi %[[addi_35]], %[[muli_19]] : i32
// GFX942-NEXT:     %[[load_10:.*]] = simt.load %[[scratch]], %[[addi_36]] {offsets = [0]} : memref<2048xf16>, i32 -> vector<8xf16>
// GFX942-NEXT:     %[[addi_37:.*]] = arith.addi %[[muli_31]], %[[muli_22]] : i32
// GFX942-NEXT:     %[[addi_38:.*]] = arith.addi %[[addi_37]], %[[muli_23]] : i32
// GFX942-NEXT:     %[[broadcast_20:.*]] = vector.broadcast %[[addi_38]] : i32 to vector<2xi32>
// GFX942-NEXT:     %[[addi_39:.*]] = arith.addi %[[broadcast_20]], %[[muli_24]] : vector<2xi32>
// GFX942-NEXT:     %[[load_11:.*]] = simt.load %[[scratch_1]], %[[addi_39]] {offsets = [0, 256]} : memref<4096xf16>, vector<2xi32> -> vector<16xf16>
// GFX942-NEXT:     %[[shuffle_6:.*]] = vector.shuffle %[[load_6]], %[[load_6]] [0, 1, 2, 3] : vector<8xf16>, vector<8xf16>
// GFX942-NEXT:     %[[shuffle_7:.*]] = vector.shuffle %[[load_7]], %[[load_7]] [0, 1, 2, 3, 8, 9, 10, 11] : vector<16xf16>, vector<16xf16>
// GFX942-NEXT:     %[[mma_2:.*]] = simt.mma %[[shuffle_7]], %[[shuffle_6]], %[[mma_1]] {instruction = "mfma.f32.16x16x16f16"} : vector<8xf16>, vector<4xf16>, vector<8xf32> -> vector<8xf32>
// GFX942-NEXT:     %[[shuffle_8:.*]] = vector.shuffle %[[load_6]], %[[load_6]] [4, 5, 6, 7] : vector<8xf16>, vector<8xf16>
// GFX942-NEXT:     %[[shuffle_9:.*]] = vector.shuffle %[[load_7]], %[[load_7]] [4, 5, 6, 7, 12, 13, 14, 15] : vector<16xf16>, vector<16xf16>
// GFX942-NEXT:     %[[mma_3:.*]] = simt.mma %[[shuffle_9]], %[[shuffle_8]], %[[mma_2]] {instruction = "mfma.f32.16x16x16f16"} : vector<8xf16>, vector<4xf16>, vector<8xf32> -> vector<8xf32>
// GFX942-NEXT:     simt.sched_barrier {interleave}
// GFX942-NEXT:     scf.yield %[[mma_3]], %[[load_10]], %[[load_11]], %[[load_8]], %[[load_9]] : vector<8xf32>, vector<8xf16>, vector<16xf16>, vector<16xf16>, vector<32xf16>
// GFX942-NEXT:   }
// GFX942-NEXT:   %[[shuffle_10:.*]] = vector.shuffle %[[loop]], %[[loop]] [0, 1, 2, 3, 4, 5, 6, 7] : vector<8xf32>, vector<8xf32>
// GFX942-NEXT:   simt.sched_barrier
// GFX942-NEXT:   %[[truncf:.*]] = arith.truncf %[[shuffle_10]] : vector<8xf32> to vector<8xf16>
// GFX942-NEXT:   %[[muli_33:.*]] = arith.muli %[[remui]], %[[c1024_i32]] : i32
// GFX942-NEXT:   %[[muli_34:.*]] = arith.muli %[[divui_4]], %[[c8_i32]] : i32
// GFX942-NEXT:   %[[addi_40:.*]] = arith.addi %[[muli_33]], %[[muli_18]] : i32
// GFX942-NEXT:   %[[addi_41:.*]] = arith.addi %[[addi_40]], %[[muli_6]] : i32
// GFX942-NEXT:   %[[addi_42:.*]] = arith.addi %[[addi_41]], %[[muli_34]] : i32
// GFX942-NEXT:   simt.store %[[truncf]], %[[arg_2]], %[[addi_42]] {offsets = [0]} : vector<8xf16>, memref<4096xf16>, i32
// GFX942-NEXT:   func.return
// GFX942-NEXT: }
// GFX942-NEXT: func.func @dot(%a: !migraphx.shaped<64x128xf16, 128x1>, %b: !migraphx.shaped<128x64xf16, 64x1>) -> !migraphx.shaped<64x64xf16, 64x1> attributes {mixr.target = "gfx942"} {
// GFX942-NEXT:   %a_buffer = host.buffer %a : !migraphx.shaped<64x128xf16, 128x1> -> memref<8192xf16>
// GFX942-NEXT:   %b_buffer = host.buffer %b : !migraphx.shaped<128x64xf16, 64x1> -> memref<8192xf16>
// GFX942-NEXT:   %out = host.alloc -> memref<4096xf16>
// GFX942-NEXT:   host.launch %a_buffer, %b_buffer, %out {blocks = 8, kernel = @dot_contract} : memref<8192xf16>, memref<8192xf16>, memref<4096xf16>
// GFX942-NEXT:   %[[result:.*]] = host.result %out : memref<4096xf16> -> !migraphx.shaped<64x64xf16, 64x1>
// GFX942-NEXT:   func.return %[[result]] : !migraphx.shaped<64x64xf16, 64x1>
// GFX942-NEXT: }
