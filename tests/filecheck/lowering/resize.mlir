// RUN: mixr-opt %s -p 'fuse,schedule{target=cpu}' | filecheck %s --check-prefix=CPU
// RUN: mixr-opt %s -p 'fuse,schedule{target=sm_90a}' | filecheck %s --check-prefix=GPU

// Taps and weights depend on the output index alone, so they are tables.
func.func @resize(%x: !migraphx.shaped<3x2x64xf32, 128x64x1>) -> !migraphx.shaped<3x4x64xf32, 256x64x1> {
  %0 = migraphx.resize %x {mode = "linear", scales = [1.0, 2.0, 1.0]}
      : <3x2x64xf32, 128x64x1> -> <3x4x64xf32, 256x64x1>
  return %0 : !migraphx.shaped<3x4x64xf32, 256x64x1>
}

// CPU-LABEL: func.func private @resize_resample
// CPU:         simt.parallel
// CPU:         scf.for
// CPU:           math.fma
// CPU:           simt.store {{.*}} : vector<{{[0-9]+}}xf32>

// GPU-LABEL: func.func private @resize_resample
// GPU:         simt.thread_id
// GPU:         simt.load
// GPU:         math.fma
// GPU:         simt.store {{.*}} : vector<{{[0-9]+}}xf32>
