// RUN: mixr-opt %s -p 'fuse,schedule{target=sm_90a}' | filecheck %s

// With channels innermost, a convolution is an implicit GEMM whose left operand comes by TMA.
func.func @strided_convolution(%x: !migraphx.shaped<1x64x8x8xf16, 4096x1x512x64>, %w: !migraphx.shaped<64x64x3x3xf16, 576x1x192x64>)
    -> !migraphx.shaped<1x64x4x4xf16, 1024x1x256x64> {
  %0 = migraphx.convolution %x, %w {dilation = [1, 1], group = 1, padding = [1, 1, 1, 1], stride = [2, 2]}
      : <1x64x8x8xf16, 4096x1x512x64>, <64x64x3x3xf16, 576x1x192x64> -> <1x64x4x4xf16, 1024x1x256x64>
  return %0 : !migraphx.shaped<1x64x4x4xf16, 1024x1x256x64>
}

// Step k is the tap (k/3, k%3). Its copy starts at the padded corner (-1, -1) of image 0.
// CHECK:       func.func private @strided_convolution_contract(%[[X:[0-9]+]]: !simt.tensor_map, %[[W:[0-9]+]]:
// CHECK-DAG:     %[[c0:.*]] = arith.constant 0 : i32
// CHECK-DAG:     %[[c3:.*]] = arith.constant 3 : i32
// CHECK-DAG:     %[[c9:.*]] = arith.constant 9 : i32
// CHECK-DAG:     %[[cm1:.*]] = arith.constant -1 : i32
// CHECK:         scf.for %[[K:[0-9]+]] = %[[c0]] to %[[c9]]
// CHECK:           %[[COLUMN:.*]] = arith.remui %[[K]], %[[c3]] :
// CHECK-NEXT:      %[[ROW:.*]] = arith.divui %[[K]], %[[c3]] :
// CHECK-NEXT:      simt.tma_load %{{[0-9]+}}, %[[X]], {{.*}}, %[[c0]], %[[cm1]], %[[cm1]], %[[c0]], %[[COLUMN]], %[[ROW]] {im2col_offsets = 2}
// CHECK:           simt.tma_load %{{[0-9]+}}, %[[W]], {{.*}}, %[[K]] :
// CHECK:         simt.wgmma
// The window's corner goes from -1 to 5 in steps of 2, along both image axes.
// CHECK:       host.tensor_map %{{.*}} {box = [64, 16], lower = [-1, -1], shape = [64, 8, 8, 1], steps = [2, 2], strides = [64, 512, 512], upper = [-2, -2]}
// CHECK-NEXT:  host.tensor_map %{{.*}} {box = [64, 16, 1], shape = [64, 64, 9], strides = [576, 64]}
