// RUN: mixr-opt %s --fuse | filecheck %s --check-prefix=KERNEL
// RUN: mixr-opt %s -p 'fuse,schedule{target=cpu}' | filecheck %s --check-prefix=CPU
// RUN: mixr-opt %s -p 'fuse,schedule{target=sm_90a}' | filecheck %s --check-prefix=GPU

// Both reductions and the result are one kernel.
func.func @softmax(%x: !migraphx.shaped<300x256xf32, 256x1>) -> !migraphx.shaped<300x256xf32, 256x1> {
  %0 = migraphx.softmax %x {axis = 1} : <300x256xf32, 256x1> -> <300x256xf32, 256x1>
  return %0 : !migraphx.shaped<300x256xf32, 256x1>
}

// KERNEL:      kernel.map_reduce {columns = [256], reduced = [256], rows = [300]} body {
// KERNEL:        kernel.reduce {{.*}} {combiner = "arith.maximumf", over = ["r0"]}
// KERNEL:        math.exp
// KERNEL:        kernel.reduce {{.*}} {combiner = "arith.addf", over = ["r0"]}
// KERNEL:        kernel.store {{.*}} {at = "256*d0 + d1"}
// KERNEL-NOT:  kernel.map_reduce

// The exponentials are made once, and wait in scratch memory.
// CPU-LABEL: func.func private @softmax_map_reduce
// CPU:         %[[KEPT:.*]] = simt.scratch
// CPU:         simt.parallel
// CPU:           arith.cmpf ogt
// CPU:           arith.shli
// CPU:           simt.store %{{.*}}, %[[KEPT]]
// CPU:           simt.load %[[KEPT]]
// CPU-NOT:       arith.shli
// CPU:           simt.store

// GPU-LABEL: func.func private @softmax_map_reduce
// GPU:         simt.shuffle_xor
// GPU:         arith.maximumf
// GPU:         math.exp
// GPU:         simt.shuffle_xor
// GPU:         arith.divf
// GPU:         simt.store
