// RUN: mixr-opt %s -p fuse | mixr-opt | filecheck %s

!cache = !migraphx.shaped<64x8xf32, 8x1>
!at = !migraphx.shaped<1x1xsi32, 1x1>
!row = !migraphx.shaped<1x8xf32, 8x1>

// The sum reads the old cache, so it runs first, though it stands last.
// CHECK-LABEL: @a_scatter_waits_for_the_readers_of_the_old_value
// CHECK:       %[[CACHE:.*]] = host.alloc {overwrites = 0
// CHECK-NOT:   kernel.scatter
// CHECK:       kernel.reduce
// CHECK:       kernel.scatter
// CHECK-NEXT:  kernel.load %[[CACHE]][
// CHECK:       kernel.store %acc, %[[CACHE]][
// CHECK-NOT:   kernel.map_reduce
// CHECK:       host.result %[[CACHE]]
func.func @a_scatter_waits_for_the_readers_of_the_old_value(%cache: !cache, %at: !at, %row: !row) -> (!cache {mixr.overwrites = 0}, !row) {
  %new = migraphx.scatter_none %cache, %at, %row {axis = 0} : !cache, !at, !row -> !cache
  %sum = migraphx.reduce_sum %cache {axes = [0]} : !cache -> !row
  return %new, %sum : !cache, !row
}

!rest = !migraphx.shaped<63x8xf32, 8x1>

// CHECK-LABEL: @only_the_new_part_of_a_concat_is_written
// CHECK:       %[[CACHE:.*]] = host.alloc {overwrites = 0
// CHECK:       kernel.map_reduce rows([[I:.*]]: 8)
// CHECK:       kernel.store %{{.*}}, %[[CACHE]][[[I]] + 504]
// CHECK-NOT:   kernel.map_reduce
// CHECK:       host.result %[[CACHE]]
func.func @only_the_new_part_of_a_concat_is_written(%cache: !cache, %row: !row) -> (!cache {mixr.overwrites = 0}) {
  %rest = migraphx.slice %cache {axes = [0], starts = [0], ends = [63]} : !cache -> !rest
  %new = migraphx.concat %rest, %row {axis = 0} : !rest, !row -> !cache
  return %new : !cache
}

// Each row moves to where another is still to be read.
// CHECK-LABEL: @a_shift_passes_through_the_workspace
// CHECK:       %[[CACHE:.*]] = host.alloc {overwrites = 0
// CHECK:       %[[TEMP:.*]] = host.alloc -> memref<512xf32>
// CHECK:       kernel.load %[[CACHE]][
// CHECK:       kernel.store %{{.*}}, %[[TEMP]][
// CHECK:       kernel.load %[[TEMP]][
// CHECK-NEXT:  kernel.store %{{.*}}, %[[CACHE]][
func.func @a_shift_passes_through_the_workspace(%cache: !cache, %row: !row) -> (!cache {mixr.overwrites = 0}) {
  %rest = migraphx.slice %cache {axes = [0], starts = [1], ends = [64]} : !cache -> !rest
  %new = migraphx.concat %rest, %row {axis = 0} : !rest, !row -> !cache
  return %new : !cache
}
