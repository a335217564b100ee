// RUN: mixr-opt %s -p 'fuse,schedule{target=cpu}' | filecheck %s --check-prefix=CPU
// RUN: mixr-opt %s -p 'fuse,schedule{target=sm_90a}' | filecheck %s --check-prefix=GPU

// The sum is taken in f32, and rounded once.
func.func @reduction(%x: !migraphx.shaped<300x256xf16, 256x1>) -> !migraphx.shaped<300x1xf16, 1x1> {
  %0 = migraphx.reduce_mean %x {axes = [1]} : <300x256xf16, 256x1> -> <300x1xf16, 1x1>
  return %0 : !migraphx.shaped<300x1xf16, 1x1>
}

// CPU-LABEL: func.func private @reduction_map_reduce
// CPU:         simt.parallel
// CPU:         scf.for
// CPU:           arith.addf {{.*}} : vector<{{[0-9]+}}xf32>
// CPU:         arith.divf
// CPU:         simt.store

// GPU-LABEL: func.func private @reduction_map_reduce
// GPU:         simt.load
// GPU:         simt.shuffle_xor
// GPU:         arith.addf
// GPU:         arith.divf
// GPU:         simt.store
