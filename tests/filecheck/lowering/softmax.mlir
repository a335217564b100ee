// RUN: mixr-opt %s -p 'fuse,schedule{target=avx2}' | filecheck %s --check-prefix=CPU
// RUN: mixr-opt %s -p 'fuse,schedule{target=sm_90a}' | filecheck %s --check-prefix=GPU
// The checks follow the values. These run the same loop nests, which shows a wrong index too.
// RUN: mixr verify %s --target avx2 --simulate
// RUN: mixr verify %s --target sm_90a --simulate

// Both reductions and the result are one kernel.
func.func @softmax(%x: !migraphx.shaped<300x256xf32, 256x1>) -> !migraphx.shaped<300x256xf32, 256x1> {
  %0 = migraphx.softmax %x {axis = 1} : <300x256xf32, 256x1> -> <300x256xf32, 256x1>
  return %0 : !migraphx.shaped<300x256xf32, 256x1>
}

// CPU:         func.func private @softmax_map_reduce(%[[X:[0-9]+]]: memref<76800xf32>, %[[OUT:[0-9]+]]:
// CPU-DAG:     %[[LOWEST:.*]] = arith.constant 0xff800000 : f32
// CPU-DAG:     %[[KEPT:.*]] = simt.scratch
// CPU-DAG:     %[[LOG2E:.*]] = arith.constant 1.44269502 : f32
// CPU:         simt.parallel
// The first pass keeps the greater of each pair, from -inf.
// CPU:           %[[START:.*]] = vector.broadcast %[[LOWEST]] :
// CPU-NEXT:      scf.for {{.*}} iter_args(%[[SO_FAR:.*]] = %[[START]])
// CPU:             simt.load %[[X]], %{{.*}} {offsets = [0, 8, 16, 24]}
// CPU:             %[[GREATER:.*]] = arith.cmpf ogt, %[[NEW:.*]], %[[SO_FAR]] :
// CPU-NEXT:        %[[NEXT:.*]] = arith.select %[[GREATER]], %[[NEW]], %[[SO_FAR]] :
// CPU-NEXT:        scf.yield %[[NEXT]] :
// CPU:           %[[MAX:.*]] = arith.select {{.*}} : f32
// The second makes exp(x - max) once, as a polynomial times a power of two, and keeps it in scratch.
// CPU:             %[[LOADED:.*]] = simt.load %[[X]], %{{.*}} {offsets = [0, 8, 16, 24]}
// CPU-NEXT:        %[[MAXES:.*]] = vector.broadcast %[[MAX]] :
// CPU-NEXT:        %[[GAP:.*]] = arith.subf %[[LOADED]], %[[MAXES]] :
// CPU:             %[[CLAMPED:.*]] = arith.select %{{.*}}, %{{.*}}, %[[GAP]] :
// CPU-NEXT:        %[[LOG2ES:.*]] = vector.broadcast %[[LOG2E]] :
// CPU:             %[[WHOLE:.*]] = math.fma %[[CLAMPED]], %[[LOG2ES]],
// CPU:             %[[BITS:.*]] = arith.bitcast %[[WHOLE]] :
// CPU:             %[[EXPONENT:.*]] = arith.shli %[[BITS]],
// CPU-NEXT:        %[[POWER:.*]] = arith.bitcast %[[EXPONENT]] :
// CPU:             %[[WEIGHTS:.*]] = arith.mulf %{{.*}}, %[[POWER]] :
// CPU:             simt.store %[[WEIGHTS]], %[[KEPT]],
// CPU:           %[[SUM:.*]] = arith.addf {{.*}} : f32
// The third only scales what was kept.
// CPU-NEXT:      scf.for
// CPU-NOT:         simt.load %[[X]],
// CPU:             %[[AGAIN:.*]] = simt.load %[[KEPT]],
// CPU-NEXT:        arith.divf %{{.*}}, %[[SUM]] :
// CPU:             %[[Y:.*]] = arith.mulf %[[AGAIN]],
// CPU:             simt.store %[[Y]], %[[OUT]], %{{.*}} {offsets = [0, 8, 16, 24]}

// A block has two rows. Each thread holds four elements, and two warps share a row.
// GPU:       func.func private @softmax_map_reduce(%[[X:[0-9]+]]: memref<76800xf32>, %[[OUT:[0-9]+]]:
// GPU-DAG:     %[[TWO_ROWS:.*]] = arith.constant 512 : i32
// GPU-DAG:     %[[FOUR:.*]] = arith.constant 4 : i32
// GPU:         %[[THREAD:.*]] = simt.thread_id
// GPU-NEXT:    %[[BLOCK:.*]] = simt.block_id
// GPU-NEXT:    %[[ROWS:.*]] = arith.muli %[[BLOCK]], %[[TWO_ROWS]] :
// GPU-NEXT:    %[[WITHIN:.*]] = arith.muli %[[THREAD]], %[[FOUR]] :
// GPU-NEXT:    %[[AT:.*]] = arith.addi %[[ROWS]], %[[WITHIN]] :
// GPU-NEXT:    %[[LOADED:.*]] = simt.load %[[X]], %[[AT]] {offsets = [0]} : {{.*}} -> vector<4xf32>
// The maximum goes across the lanes, and then across the warps through shared memory.
// GPU:         %[[OTHER:.*]] = simt.shuffle_xor %[[MINE:.*]] {lane_mask = 16}
// GPU-NEXT:    %[[OF_WARP:.*]] = arith.maximumf %[[MINE]], %[[OTHER]] :
// GPU-NEXT:    simt.store %[[OF_WARP]], %[[SHARED:[0-9]+]], %[[THREAD]] {
// GPU-NEXT:    simt.barrier
// GPU:         simt.load %[[SHARED]], %{{.*}} {offsets = [0, 32]}
// GPU:         %[[MAX:.*]] = arith.maximumf
// GPU-NEXT:    %[[MAXES:.*]] = vector.broadcast %[[MAX]] :
// GPU-NEXT:    %[[GAP:.*]] = arith.subf %[[LOADED]], %[[MAXES]] :
// GPU-NEXT:    %[[WEIGHTS:.*]] = math.exp %[[GAP]] :
// GPU:         simt.barrier
// GPU:         %[[SUM:.*]] = arith.addf
// GPU-NEXT:    %[[FACTOR:.*]] = arith.divf %{{.*}}, %[[SUM]] :
// GPU-NEXT:    %[[FACTORS:.*]] = vector.broadcast %[[FACTOR]] :
// GPU-NEXT:    %[[Y:.*]] = arith.mulf %[[WEIGHTS]], %[[FACTORS]] :
// GPU-NEXT:    simt.store %[[Y]], %[[OUT]], %[[AT]] {offsets = [0]}
// GPU:       host.launch {{.*}} {blocks = 150,
