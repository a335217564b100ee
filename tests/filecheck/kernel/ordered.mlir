// RUN: mixr-opt %s --split-input-file -p fuse | filecheck %s
// RUN: mixr-opt %s --split-input-file -p fuse --mlir-print-op-generic | mixr-opt --split-input-file | filecheck %s
// RUN: mixr-opt %s --split-input-file -p lower-to-loops | filecheck %s --check-prefix=LOOPS

// The values and the indices share a kernel, and the transpose joins its source.
func.func @top_k(%x: !migraphx.shaped<9x4xui8, 4x1>)
    -> (!migraphx.shaped<4x3xui8, 3x1>, !migraphx.shaped<4x3xsi64, 3x1>) {
  %t = migraphx.transpose %x {permutation = [1, 0]} : <9x4xui8, 4x1> -> <4x9xui8, 1x4>
  %best = migraphx.topk %t {axis = 1, k = 3} : <4x9xui8, 1x4> -> <4x3xui8, 3x1>
  %where = migraphx.topk_indices %t {axis = -1, k = 3, largest = 1} : <4x9xui8, 1x4> -> <4x3xsi64, 3x1>
  return %best, %where : !migraphx.shaped<4x3xui8, 3x1>, !migraphx.shaped<4x3xsi64, 3x1>
}

// CHECK:      kernel.topk rows(i: 4) ranks(k: 3) candidates(c: 9) descending unsigned source {
// CHECK-NEXT:   kernel.load %x_buffer[4*c + i]
// CHECK:      } epilogue(%value: i8, %position: i32) {
// CHECK-NEXT:   %[[WIDE:.*]] = arith.extsi %position : i32 to i64
// CHECK-DAG:    kernel.store %[[WIDE]], %{{.*}}[3*i + k] : memref<12xi64>
// CHECK-DAG:    kernel.store %value, %{{.*}}[3*i + k] : memref<12xi8>
// CHECK-NOT:  kernel.topk

// Nine candidates take four passes. The right run wins only if it is strictly better.
// LOOPS-LABEL: @top_k
// LOOPS:       scf.for %pass = %c0 to %c4
// LOOPS:         scf.for %out = %c0 to %c9
// LOOPS:           %is_better = arith.cmpi ugt, %right_key, %left_key
// LOOPS:       scf.for %k = %c0 to %c3

// -----

// A reversed scan runs through its memory backwards.
func.func @scan(%x: !migraphx.shaped<4x9xf32, 9x1>) -> !migraphx.shaped<4x9xf32, 9x1> {
  %y = migraphx.prefix_scan_sum %x {axis = 1, exclusive = 1, reverse = 1} : <4x9xf32, 9x1> -> <4x9xf32, 9x1>
  return %y : !migraphx.shaped<4x9xf32, 9x1>
}

// CHECK:      kernel.scan rows(i: 4) scanned(j: 9) by addf exclusive source {
// CHECK-NEXT:   kernel.load %x_buffer[9*i - j + 8]
// CHECK:        kernel.store %acc, %out[9*i - j + 8]

// LOOPS-LABEL: @scan
// LOOPS:       scf.for %j = %c0 to %c9 step %c1 iter_args(%acc_so_far = %c0_f32)
// LOOPS:         memref.store %acc_so_far
// LOOPS-NEXT:    %acc_next = arith.addf %acc_so_far, %x_elem

// -----

// The indices vary along the first axis, which is a batch, and not along the last, which is columns.
func.func @scatter(
    %x: !migraphx.shaped<2x9x8xf32, 72x8x1>, %at: !migraphx.shaped<2x5x8xui32, 5x1x0>,
    %new: !migraphx.shaped<2x5x8xf32, 40x8x1>
) -> !migraphx.shaped<2x9x8xf32, 72x8x1> {
  %y = migraphx.scatter_max %x, %at, %new {axis = 1}
      : <2x9x8xf32, 72x8x1>, <2x5x8xui32, 5x1x0>, <2x5x8xf32, 40x8x1> -> <2x9x8xf32, 72x8x1>
  return %y : !migraphx.shaped<2x9x8xf32, 72x8x1>
}

// CHECK:      kernel.scatter batch(b: 2) targets(t: 9) updates(u: 5) columns(j: 8) by maximumf initial {
// CHECK-NEXT:   kernel.load %x_buffer[72*b + 8*t + j]
// CHECK:      } position {
// CHECK-NEXT:   kernel.load %at_buffer[5*b + u]
// CHECK:        arith.minui
// CHECK:      } update {
// CHECK-NEXT:   kernel.load %new_buffer[40*b + 8*u + j]
// CHECK:        kernel.store %acc, %out[72*b + 8*t + j]

// LOOPS-LABEL: @scatter
// LOOPS:       scf.for %u = %c0 to %c5
// LOOPS:         %earlier = memref.load %line[%target]
// LOOPS-NEXT:    %combined = arith.maximumf %earlier, %new_elem
// LOOPS-NEXT:    memref.store %combined, %line[%target]
