// RUN: mixr-opt %s --fuse | filecheck %s
// These cases show what joins a kernel, and where one ends.

// Only the points that the slice keeps are stored.
func.func @a_slice_joins_as_a_predicate(%a: !migraphx.shaped<16x8xf32, 8x1>, %b: !migraphx.shaped<8x32xf32, 32x1>)
    -> (!migraphx.shaped<16x5xf32, 5x1>) {
  %y = migraphx.dot %a, %b : <16x8xf32, 8x1>, <8x32xf32, 32x1> -> <16x32xf32, 32x1>
  %s = migraphx.slice %y {axes = [1], starts = [4], ends = [9]} : <16x32xf32, 32x1> -> <16x5xf32, 5x1>
  return %s : !migraphx.shaped<16x5xf32, 5x1>
}

// CHECK-LABEL: @a_slice_joins_as_a_predicate(
// CHECK:       kernel.contract m(m: 16) n(n: 32) k(k: 8) lhs {
// CHECK-NEXT:    %a_1 = kernel.load %a_buffer[8*m + k] : memref<128xf32>
// CHECK-NEXT:    kernel.yield %a_1 : f32
// CHECK-NEXT:  } rhs {
// CHECK-NEXT:    %b_1 = kernel.load %b_buffer[32*k + n] : memref<256xf32>
// CHECK-NEXT:    kernel.yield %b_1 : f32
// CHECK-NEXT:  } epilogue(%acc: f32) {
// CHECK-NEXT:    kernel.store %acc, %out[5*m + n - 4] if 0 <= n - 4 < 5 : memref<80xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  host.result

// The GEMM combines runs of 16, and a second kernel adds the two runs of each row.
func.func @a_trailing_reduction_begins_in_the_epilogue(%a: !migraphx.shaped<16x8xf32, 8x1>, %b: !migraphx.shaped<8x32xf32, 32x1>)
    -> (!migraphx.shaped<16x1xf32, 1x1>) {
  %y = migraphx.dot %a, %b : <16x8xf32, 8x1>, <8x32xf32, 32x1> -> <16x32xf32, 32x1>
  %s = migraphx.reduce_sum %y {axes = [1]} : <16x32xf32, 32x1> -> <16x1xf32, 1x1>
  return %s : !migraphx.shaped<16x1xf32, 1x1>
}

// CHECK-LABEL: @a_trailing_reduction_begins_in_the_epilogue(
// CHECK:       kernel.contract m(m: 16) n(n0: 2, n1: 16) k(k: 8) lhs {
// CHECK-NEXT:    %a_1 = kernel.load %a_buffer[8*m + k] : memref<128xf32>
// CHECK-NEXT:    kernel.yield %a_1 : f32
// CHECK-NEXT:  } rhs {
// CHECK-NEXT:    %b_1 = kernel.load %b_buffer[32*k + 16*n0 + n1] : memref<256xf32>
// CHECK-NEXT:    kernel.yield %b_1 : f32
// CHECK-NEXT:  } epilogue(%acc: f32) {
// CHECK-NEXT:    kernel.store addf %acc, %y_buffer[2*m + n0] : memref<32xf32>
// CHECK-NEXT:  }
// CHECK:       kernel.map_reduce rows(i: 16) reduced(r: 2) {
// CHECK-NEXT:    %y = kernel.load %y_buffer[2*i + r] : memref<32xf32>
// CHECK-NEXT:    %row_sum = kernel.reduce addf %y over(r) : f32
// CHECK-NEXT:    kernel.store %row_sum, %out[i] : memref<16xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  host.result

// Its sum is spread over the row again, so the next kernel needs the whole product.
func.func @a_norm_does_not_begin_in_the_epilogue(%a: !migraphx.shaped<16x8xf32, 8x1>, %b: !migraphx.shaped<8x32xf32, 32x1>)
    -> (!migraphx.shaped<16x32xf32, 32x1>) {
  %y = migraphx.dot %a, %b : <16x8xf32, 8x1>, <8x32xf32, 32x1> -> <16x32xf32, 32x1>
  %s = migraphx.reduce_sum %y {axes = [1]} : <16x32xf32, 32x1> -> <16x1xf32, 1x1>
  %z = migraphx.div %y, %s : <16x32xf32, 32x1>, <16x1xf32, 1x1> -> <16x32xf32, 32x1>
  return %z : !migraphx.shaped<16x32xf32, 32x1>
}

// CHECK-LABEL: @a_norm_does_not_begin_in_the_epilogue(
// CHECK:       kernel.contract m(m: 16) n(n: 32) k(k: 8) lhs {
// CHECK-NEXT:    %a_1 = kernel.load %a_buffer[8*m + k] : memref<128xf32>
// CHECK-NEXT:    kernel.yield %a_1 : f32
// CHECK-NEXT:  } rhs {
// CHECK-NEXT:    %b_1 = kernel.load %b_buffer[32*k + n] : memref<256xf32>
// CHECK-NEXT:    kernel.yield %b_1 : f32
// CHECK-NEXT:  } epilogue(%acc: f32) {
// CHECK-NEXT:    kernel.store %acc, %y_buffer[32*m + n] : memref<512xf32>
// CHECK-NEXT:  }
// CHECK:       kernel.map_reduce rows(i: 16) columns(j: 32) reduced(r: 32) {
// CHECK-NEXT:    %y = kernel.load %y_buffer[32*i + j] : memref<512xf32>
// CHECK-NEXT:    %y_1 = kernel.load %y_buffer[32*i + r] : memref<512xf32>
// CHECK-NEXT:    %row_sum = kernel.reduce addf %y_1 over(r) : f32
// CHECK-NEXT:    %quotient = arith.divf %y, %row_sum : f32
// CHECK-NEXT:    kernel.store %quotient, %out[32*i + j] : memref<512xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  host.result

// The weights are broadcast along the batch, so one GEMM covers it.
func.func @a_shared_operand_makes_the_batch_rows(%a: !migraphx.shaped<3x16x8xf32, 128x8x1>, %b: !migraphx.shaped<3x8x32xf32, 0x32x1>)
    -> (!migraphx.shaped<3x16x32xf32, 512x32x1>) {
  %y = migraphx.dot %a, %b : <3x16x8xf32, 128x8x1>, <3x8x32xf32, 0x32x1> -> <3x16x32xf32, 512x32x1>
  return %y : !migraphx.shaped<3x16x32xf32, 512x32x1>
}

// CHECK-LABEL: @a_shared_operand_makes_the_batch_rows(
// CHECK:       kernel.contract m(m0: 3, m1: 16) n(n: 32) k(k: 8) lhs {
// CHECK-NEXT:    %a_1 = kernel.load %a_buffer[128*m0 + 8*m1 + k] : memref<384xf32>
// CHECK-NEXT:    kernel.yield %a_1 : f32
// CHECK-NEXT:  } rhs {
// CHECK-NEXT:    %b_1 = kernel.load %b_buffer[32*k + n] : memref<256xf32>
// CHECK-NEXT:    kernel.yield %b_1 : f32
// CHECK-NEXT:  } epilogue(%acc: f32) {
// CHECK-NEXT:    kernel.store %acc, %out[512*m0 + 32*m1 + n] : memref<1536xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  host.result

// Neither needs the other, and they have the same rows.
func.func @two_reductions_of_one_input_are_one_kernel(%x: !migraphx.shaped<6x8xf32, 8x1>)
    -> (!migraphx.shaped<6x1xf32, 1x1>, !migraphx.shaped<6x1xf32, 1x1>) {
  %s = migraphx.reduce_sum %x {axes = [1]} : <6x8xf32, 8x1> -> <6x1xf32, 1x1>
  %m = migraphx.reduce_max %x {axes = [1]} : <6x8xf32, 8x1> -> <6x1xf32, 1x1>
  return %s, %m : !migraphx.shaped<6x1xf32, 1x1>, !migraphx.shaped<6x1xf32, 1x1>
}

// CHECK-LABEL: @two_reductions_of_one_input_are_one_kernel(
// CHECK:       kernel.map_reduce rows(i: 6) reduced(r0: 8, r1: 8) {
// CHECK-NEXT:    %x_1 = kernel.load %x_buffer[8*i + r0] : memref<48xf32>
// CHECK-NEXT:    %row_sum = kernel.reduce addf %x_1 over(r0) : f32
// CHECK-NEXT:    %x_2 = kernel.load %x_buffer[8*i + r1] : memref<48xf32>
// CHECK-NEXT:    %row_max = kernel.reduce maximumf %x_2 over(r1) : f32
// CHECK-NEXT:    kernel.store %row_sum, %out[i] : memref<6xf32>
// CHECK-NEXT:    kernel.store %row_max, %out_1[i] : memref<6xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  host.result

// Neither load leaves its buffer.
func.func @a_concat_selects_between_predicated_loads(%x: !migraphx.shaped<2x3xf32, 3x1>, %y: !migraphx.shaped<2x5xf32, 5x1>)
    -> (!migraphx.shaped<2x8xf32, 8x1>) {
  %z = migraphx.concat %x, %y {axis = 1} : <2x3xf32, 3x1>, <2x5xf32, 5x1> -> <2x8xf32, 8x1>
  return %z : !migraphx.shaped<2x8xf32, 8x1>
}

// CHECK-LABEL: @a_concat_selects_between_predicated_loads(
// CHECK:       kernel.map_reduce rows(i0: 2, i1: 8) {
// CHECK-NEXT:    %inside = kernel.within 0 <= i1 - 3 < 5
// CHECK-NEXT:    %y_1 = kernel.load %y_buffer[5*i0 + i1 - 3] if 0 <= i1 - 3 < 5 : memref<10xf32>
// CHECK-NEXT:    %x_1 = kernel.load %x_buffer[3*i0 + i1] if 0 <= i1 < 3 : memref<6xf32>
// CHECK-NEXT:    %selected = arith.select %inside, %y_1, %x_1 : f32
// CHECK-NEXT:    kernel.store %selected, %out[8*i0 + i1] : memref<16xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  host.result

// A negative index counts from the end.
func.func @a_gather_clamps_its_position(%table: !migraphx.shaped<9x4xf32, 4x1>, %ids: !migraphx.shaped<5xi32, 1>)
    -> (!migraphx.shaped<5x4xf32, 4x1>) {
  %z = migraphx.gather %table, %ids {axis = 0} : <9x4xf32, 4x1>, <5xi32, 1> -> <5x4xf32, 4x1>
  return %z : !migraphx.shaped<5x4xf32, 4x1>
}

// CHECK-LABEL: @a_gather_clamps_its_position(
// CHECK:       kernel.map_reduce rows(i0: 5, i1: 4) reduced(r: 9) {
// CHECK-NEXT:    %ids_1 = kernel.load %ids_buffer[i0] : memref<5xi32>
// CHECK-NEXT:    %wide = arith.extsi %ids_1 : i32 to i64
// CHECK-NEXT:    %constant = arith.constant 0 : i64
// CHECK-NEXT:    %condition = arith.cmpi slt, %wide, %constant : i64
// CHECK-NEXT:    %constant_1 = arith.constant 9 : i64
// CHECK-NEXT:    %sum = arith.addi %wide, %constant_1 : i64
// CHECK-NEXT:    %selected = arith.select %condition, %sum, %wide : i64
// CHECK-NEXT:    %max = arith.maxsi %selected, %constant : i64
// CHECK-NEXT:    %constant_2 = arith.constant 8 : i64
// CHECK-NEXT:    %min = arith.minui %max, %constant_2 : i64
// CHECK-NEXT:    %narrow = arith.trunci %min : i64 to i32
// CHECK-NEXT:    %table_1 = kernel.load %table_buffer[4*r + i1] : memref<36xf32>
// CHECK-NEXT:    %gathered = kernel.at %table_1[r = %narrow] : f32, i32
// CHECK-NEXT:    kernel.store %gathered, %out[4*i0 + i1] : memref<20xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  host.result
