// Each example becomes one kernel.
// RUN: cat %examples/attention.mlir %examples/resize.mlir %examples/reshape.mlir | mixr-opt --fuse | filecheck %s

// CHECK-LABEL: @attention
// CHECK:       kernel.attention
// CHECK-NOT:   kernel.{{attention|contract|map_reduce|resample}}
// CHECK-LABEL: @resize
// CHECK:       kernel.resample
// CHECK-NOT:   kernel.{{attention|contract|map_reduce|resample}}
// CHECK-LABEL: @merge_heads
// CHECK:       kernel.map_reduce
// CHECK-NOT:   kernel.{{attention|contract|map_reduce|resample}}
