// RUN: mixr-opt %s -p 'fuse,schedule{target=cpu}' | filecheck %s --check-prefix=CPU
// RUN: mixr-opt %s -p 'fuse,schedule{target=sm_90a}' | filecheck %s --check-prefix=GPU

// The reshape collapses axes that are apart in memory. It is a copy through an index map.
func.func @reshape(%x: !migraphx.shaped<4x50x16xf32, 800x16x1>) -> !migraphx.shaped<50x64xf32, 64x1> {
  %0 = migraphx.transpose %x {permutation = [1, 0, 2]} : <4x50x16xf32, 800x16x1> -> <50x4x16xf32, 16x800x1>
  %1 = migraphx.reshape %0 {dims = [50, 64]} : <50x4x16xf32, 16x800x1> -> <50x64xf32, 64x1>
  return %1 : !migraphx.shaped<50x64xf32, 64x1>
}

// CPU-LABEL: func.func private @reshape_map_reduce
// CPU:         simt.parallel
// CPU:         scf.for
// CPU:           simt.load {{.*}} -> vector<{{[0-9]+}}xf32>
// CPU:           simt.store

// GPU-LABEL: func.func private @reshape_map_reduce
// GPU:         simt.thread_id
// GPU:         simt.load {{.*}} -> vector<{{[0-9]+}}xf32>
// GPU:         simt.store
