// RUN: mixr-opt %s -p 'fuse,schedule{target=cpu}' | filecheck %s --check-prefix=CPU
// RUN: mixr-opt %s -p 'fuse,schedule{target=sm_90a}' | filecheck %s --check-prefix=GPU

// An implicit GEMM: the window is an index map, and the padding is its guards.
func.func @convolution(%x: !migraphx.shaped<1x16x15x15xf16, 3600x225x15x1>,
    %w: !migraphx.shaped<64x16x3x3xf16, 144x9x3x1>) -> !migraphx.shaped<1x64x8x15xf16, 7680x120x15x1> {
  %0 = migraphx.convolution %x, %w {dilation = [1, 1], group = 1, padding = [1, 0, 1, 2], stride = [2, 1]}
      : <1x16x15x15xf16, 3600x225x15x1>, <64x16x3x3xf16, 144x9x3x1> -> <1x64x8x15xf16, 7680x120x15x1>
  return %0 : !migraphx.shaped<1x64x8x15xf16, 7680x120x15x1>
}

// CPU-LABEL: func.func private @convolution_contract
// CPU:         simt.parallel
// CPU:         scf.for
// CPU:           math.fma {{.*}} : vector<{{[0-9]+}}xf32>
// CPU:         arith.truncf
// CPU:         simt.store

// GPU-LABEL: func.func private @convolution_contract
// GPU:         scf.for
// GPU:           simt.mbarrier_wait
// GPU:           simt.wgmma {{.*}}input_type = f16
// GPU:         arith.truncf
// GPU:         simt.{{store|tma_store}}
