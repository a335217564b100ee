// The first command fails unless each error is on its marked line.
// RUN: mixr-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: error: simt.load cannot move vector<4xf16> to or from memref<8xf32>
func.func @f(%x: memref<8xf32>, %i: i32) {
  // expected-error @+1
  %0 = simt.load %x, %i {offsets = [0]} : memref<8xf32>, i32 -> vector<4xf16>
  return
}

// -----

// CHECK: error: simt.load has no attribute 'ofsets'; it takes offsets
func.func @f(%x: memref<8xf32>, %i: i32) {
  // expected-error @+1
  %0 = simt.load %x, %i {offsets = [0], ofsets = [1]} : memref<8xf32>, i32 -> f32
  return
}

// -----

// CHECK: error: simt.load needs a scalar or a vector with one axis, not vector<2x2xf32>
func.func @f(%x: memref<8xf32>, %i: i32) {
  // expected-error @+1
  %0 = simt.load %x, %i {offsets = [0]} : memref<8xf32>, i32 -> vector<2x2xf32>
  return
}

// -----

// CHECK: error: simt.load needs an index of i32 or i64, not f32
func.func @f(%x: memref<8xf32>, %i: f32) {
  // expected-error @+1
  %0 = simt.load %x, %i {offsets = [0]} : memref<8xf32>, f32 -> f32
  return
}

// -----

// CHECK: error: simt.load has 3 indices, but needs one, or one for each offset
func.func @f(%x: memref<8xf32>, %i: vector<3xi32>) {
  // expected-error @+1
  %0 = simt.load %x, %i {offsets = [0, 4]} : memref<8xf32>, vector<3xi32> -> vector<2xf32>
  return
}

// -----

// CHECK: error: simt.load needs a mask of i1, not i32
func.func @f(%x: memref<8xf32>, %i: i32) {
  // expected-error @+1
  %0 = simt.load %x, %i, %i {offsets = [0]} : memref<8xf32>, i32, i32 -> f32
  return
}

// -----

// CHECK: error: simt.load has 3 mask bits for 4 elements in 1 runs
func.func @f(%x: memref<8xf32>, %i: i32, %m: vector<3xi1>) {
  // expected-error @+1
  %0 = simt.load %x, %i, %m {offsets = [0]} : memref<8xf32>, i32, vector<3xi1> -> vector<4xf32>
  return
}

// -----

// CHECK: error: simt.store cannot move 4 elements in 3 equal runs
func.func @f(%v: vector<4xf32>, %x: memref<8xf32>, %i: i32) {
  // expected-error @+1
  simt.store %v, %x, %i {offsets = [0, 2, 4]} : vector<4xf32>, memref<8xf32>, i32
  return
}

// -----

// CHECK: error: simt.load moves runs of 32 bytes, but a GPU moves 1, 2, 4, 8 or 16
func.func private @k(%x: memref<8xf32>) attributes {mixr.target = "sm_80", simt.threads = 128, simt.scratch_bytes = 0} {
  %i = arith.constant 0 : i32
  // expected-error @+1
  %0 = simt.load %x, %i {offsets = [0]} : memref<8xf32>, i32 -> vector<8xf32>
  return
}

// -----

// CHECK: error: simt.load has a mask bit for each element, but a GPU masks whole runs
func.func private @k(%x: memref<8xf32>) attributes {mixr.target = "sm_80", simt.threads = 128, simt.scratch_bytes = 0} {
  %i = arith.constant 0 : i32
  %m = arith.constant dense<true> : vector<4xi1>
  // expected-error @+1
  %0 = simt.load %x, %i, %m {offsets = [0]} : memref<8xf32>, i32, vector<4xi1> -> vector<4xf32>
  return
}

// -----

// CHECK: error: simt.scratch has offset = -16, which must be a multiple of 4 from 0 to 9223372036854775807
func.func @f() {
  // expected-error @+1
  %0 = simt.scratch {offset = -16} -> memref<8xf32>
  return
}

// -----

// CHECK: error: simt.scratch needs a flat buffer of floats or signless integers, such as memref<8xf32>, not memref<?xf32>
func.func @f() {
  // expected-error @+1
  %0 = simt.scratch {offset = 0} -> memref<?xf32>
  return
}

// -----

// CHECK: error: simt.scratch is out of bounds: it ends at byte 128, but simt.scratch_bytes is 64
func.func private @k() attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 64} {
  // expected-error @+1
  %t = simt.scratch {offset = 0} -> memref<64xf16>
  return
}

// -----

// CHECK: error: simt.parallel needs a region with one argument, the task's number as an i64
func.func @f() {
  // expected-error @+1
  simt.parallel tasks {
  ^bb0(%task: i32):
  }
  return
}

// -----

// CHECK: error: simt.parallel must be an outermost loop of its kernel
func.func private @k() attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 0} {
  simt.parallel tasks {
  ^bb0(%a: i64):
    // expected-error @+1
    simt.parallel tasks {
    ^bb1(%b: i64):
    }
  }
  return
}

// -----

// CHECK: error: simt.permute needs positions of vector<8xi32>, not vector<4xi32>
func.func @f(%v: vector<8xf32>, %p: vector<4xi32>) {
  // expected-error @+1
  %0 = simt.permute %v, %p : vector<8xf32>, vector<4xi32> -> vector<8xf32>
  return
}

// -----

// CHECK: error: simt.dot needs a right operand of vector<32xi8>, not vector<8xi8>
func.func @f(%c: vector<8xi32>, %a: vector<4xi8>, %b: vector<8xi8>) {
  // expected-error @+1
  %0 = simt.dot %c, %a, %b : vector<8xi32>, vector<4xi8>, vector<8xi8> -> vector<8xi32>
  return
}

// -----

// CHECK: error: simt.prefetch needs an index of i32 or i64, not i8
func.func @f(%x: memref<8xf32>, %i: i8) {
  // expected-error @+1
  simt.prefetch %x, %i : memref<8xf32>, i8
  return
}

// -----

// CHECK: error: simt.thread_id result 'result' at position 0 does not verify: Expected attribute i32 but got i64
func.func @f() {
  // expected-error @+1
  %0 = simt.thread_id -> i64
  return
}

// -----

// CHECK: error: simt.block_id does not exist on avx2
func.func private @k() attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 0} {
  // expected-error @+1
  %0 = simt.block_id -> i32
  return
}

// -----

// CHECK: error: simt.shuffle_xor must give the type that it takes
func.func @f(%v: f32) {
  // expected-error @+1
  %0 = simt.shuffle_xor %v {lane_mask = 1} : f32 -> i32
  return
}

// -----

// CHECK: error: simt.shuffle_xor has lane_mask = 32, which must be from 0 to 31
func.func private @k() attributes {mixr.target = "sm_80", simt.threads = 128, simt.scratch_bytes = 0} {
  %i = arith.constant 0 : i32
  // expected-error @+1
  %0 = simt.shuffle_xor %i {lane_mask = 32} : i32 -> i32
  return
}

// -----

// CHECK: error: simt.barrier has threads = 256, which must be a multiple of 32 from 32 to 128
func.func private @k() attributes {mixr.target = "sm_80", simt.threads = 128, simt.scratch_bytes = 0} {
  %i = arith.constant 0 : i32
  // expected-error @+1
  simt.barrier %i {threads = 256} : i32
  return
}

// -----

// CHECK: error: simt.barrier has the number = 16, which must be from 0 to 15
func.func private @k() attributes {mixr.target = "sm_80", simt.threads = 128, simt.scratch_bytes = 0} {
  %i = arith.constant 16 : i32
  // expected-error @+1
  simt.barrier %i {threads = 128} : i32
  return
}

// -----

// CHECK: error: simt.barrier must wait for the whole block, since gfx942 has no named barriers
func.func private @k() attributes {mixr.target = "gfx942", simt.threads = 128, simt.scratch_bytes = 0} {
  %i = arith.constant 0 : i32
  // expected-error @+1
  simt.barrier %i {threads = 64} : i32
  return
}

// -----

// CHECK: error: simt.mma cannot run: gfx90a has no instruction mfma.f32.16x16x32.f16
func.func private @k() attributes {mixr.target = "gfx90a", simt.threads = 128, simt.scratch_bytes = 0} {
  %a = arith.constant dense<0.0> : vector<8xf16>
  %c = arith.constant dense<0.0> : vector<4xf32>
  // expected-error @+1
  %0 = simt.mma %a, %a, %c {instruction = "mfma.f32.16x16x32.f16"} : vector<8xf16>, vector<8xf16>, vector<4xf32> -> vector<4xf32>
  return
}

// -----

// CHECK: error: simt.mma needs fragments of 4 f16, not vector<6xf16>
func.func private @k() attributes {mixr.target = "gfx90a", simt.threads = 128, simt.scratch_bytes = 0} {
  %a = arith.constant dense<0.0> : vector<6xf16>
  %c = arith.constant dense<0.0> : vector<4xf32>
  // expected-error @+1
  %0 = simt.mma %a, %a, %c {instruction = "mfma.f32.16x16x16f16"} : vector<6xf16>, vector<6xf16>, vector<4xf32> -> vector<4xf32>
  return
}

// -----

// CHECK: error: simt.mma needs an accumulator of 16 f32, not vector<4xf32>
func.func private @k() attributes {mixr.target = "gfx90a", simt.threads = 128, simt.scratch_bytes = 0} {
  %a = arith.constant dense<0.0> : vector<8xf16>
  %c = arith.constant dense<0.0> : vector<4xf32>
  // expected-error @+1
  %0 = simt.mma %a, %a, %c {instruction = "mfma.f32.16x16x16f16"} : vector<8xf16>, vector<8xf16>, vector<4xf32> -> vector<4xf32>
  return
}

// -----

// CHECK: error: simt.async_copy needs its tile in shared memory, from simt.scratch
func.func @f(%x: memref<8xf32>, %i: i32) {
  // expected-error @+1
  simt.async_copy %x, %i, %x, %i {offsets = [0], tile_offsets = [0]} : memref<8xf32>, i32, memref<8xf32>, i32
  return
}

// -----

// CHECK: error: simt.async_copy has 2 offsets, but 1 tile_offsets
func.func @f(%x: memref<64xf16>, %i: i32) {
  %t = simt.scratch {offset = 0} -> memref<64xf16>
  // expected-error @+1
  simt.async_copy %t, %i, %x, %i {offsets = [0, 8], tile_offsets = [0]} : memref<64xf16>, i32, memref<64xf16>, i32
  return
}

// -----

// CHECK: error: simt.async_copy_wait has pending = -1, which must be from 0 to 63
func.func @f() {
  // expected-error @+1
  simt.async_copy_wait {pending = -1}
  return
}

// -----

// CHECK: error: simt.async_copy_commit does not exist on gfx942
func.func private @k() attributes {mixr.target = "gfx942", simt.threads = 128, simt.scratch_bytes = 0} {
  // expected-error @+1
  simt.async_copy_commit
  return
}

// -----

// CHECK: error: simt.load_matrix moves 16 bytes a lane, not vector<4xf16>
func.func @f(%i: i32) {
  %t = simt.scratch {offset = 0} -> memref<64xf16>
  // expected-error @+1
  %0 = simt.load_matrix %t, %i : memref<64xf16>, i32 -> vector<4xf16>
  return
}

// -----

// CHECK: error: simt.load_matrix transposes elements of 16 bits, not f32
func.func @f(%i: i32) {
  %b = simt.scratch {offset = 0} -> memref<2xf32>
  // expected-error @+1
  %0 = simt.load_matrix %b, %i {transposed} : memref<2xf32>, i32 -> vector<4xf32>
  return
}

// -----

// CHECK: error: simt.store_matrix stores elements of 16 bits, not vector<4xf32>
func.func @f(%v: vector<4xf32>, %i: i32) {
  %b = simt.scratch {offset = 0} -> memref<2xf32>
  // expected-error @+1
  simt.store_matrix %v, %b, %i : vector<4xf32>, memref<2xf32>, i32
  return
}

// -----

// CHECK: error: simt.cluster_barrier has blocks = 64, which must be from 1 to 8
func.func private @k() attributes {mixr.target = "sm_90a", simt.threads = 128, simt.scratch_bytes = 0} {
  // expected-error @+1
  simt.cluster_barrier () {blocks = 64}
  return
}

// -----

// CHECK: error: simt.cluster_barrier is for 4 blocks, but an earlier one for 2
func.func private @k() attributes {mixr.target = "sm_90a", simt.threads = 128, simt.scratch_bytes = 0} {
  simt.cluster_barrier () {blocks = 2}
  // expected-error @+1
  simt.cluster_barrier () {blocks = 4}
  return
}

// -----

// CHECK: error: simt.cluster_load needs its buffer in shared memory, from simt.scratch
func.func @f(%x: memref<8xf32>, %i: i32) {
  // expected-error @+1
  %0 = simt.cluster_load %x, %i, %i : memref<8xf32>, i32, i32 -> vector<4xf32>
  return
}

// -----

// CHECK: error: simt.grid_dependency_wait does not exist on sm_80
func.func private @k() attributes {mixr.target = "sm_80", simt.threads = 128, simt.scratch_bytes = 0} {
  // expected-error @+1
  simt.grid_dependency_wait
  return
}

// -----

// CHECK: error: simt.set_max_registers has count = 100, which must be a multiple of 8 from 24 to 256
func.func @f() {
  // expected-error @+1
  simt.set_max_registers {count = 100}
  return
}

// -----

// CHECK: error: simt.set_max_registers needs whole warp groups of 128 threads, but its kernel has 96
func.func private @k() attributes {mixr.target = "sm_90a", simt.threads = 96, simt.scratch_bytes = 0} {
  // expected-error @+1
  simt.set_max_registers {count = 40}
  return
}

// -----

// CHECK: error: simt.mbarrier_init has arrivals = 0, which must be from 1 to 1048575
func.func @f(%i: i32) {
  %b = simt.scratch {offset = 0} -> memref<2xi64>
  // expected-error @+1
  simt.mbarrier_init %b, %i {arrivals = 0} : memref<2xi64>, i32
  return
}

// -----

// CHECK: error: simt.mbarrier_arrive has expect_bytes = 1048576, which must be from 0 to 1048575
func.func @f(%i: i32, %p: i1) {
  %b = simt.scratch {offset = 0} -> memref<2xi64>
  // expected-error @+1
  simt.mbarrier_arrive %b, %i, %p {expect_bytes = 1048576} : memref<2xi64>, i32, i1
  return
}

// -----

// CHECK: error: simt.mbarrier_wait needs mbarriers of i64, not memref<64xf16>
func.func @f(%i: i32) {
  %t = simt.scratch {offset = 0} -> memref<64xf16>
  // expected-error @+1
  simt.mbarrier_wait %t, %i, %i : memref<64xf16>, i32, i32
  return
}

// -----

// CHECK: error: simt.tma_load has 3 coordinates, but needs 4: the channel, each image axis, the batch, and then the im2col offsets
func.func @f(%m: !simt.tensor_map, %p: i1, %i: i32) {
  %t = simt.scratch {offset = 0} -> memref<64xf16>
  %b = simt.scratch {offset = 0} -> memref<2xi64>
  // expected-error @+1
  simt.tma_load %p, %m, %t, %i, %b, %i, %i, %i, %i {im2col_offsets = 1} : i1, !simt.tensor_map, memref<64xf16>, i32, memref<2xi64>, i32, i32, i32, i32
  return
}

// -----

// CHECK: error: simt.tma_load can multicast only in a kernel with a simt.cluster_barrier for 2 blocks
func.func private @k(%m: !simt.tensor_map) attributes {mixr.target = "sm_90a", simt.threads = 128, simt.scratch_bytes = 128} {
  %i = arith.constant 0 : i32
  %p = arith.constant true
  %t = simt.scratch {offset = 0} -> memref<64xf16>
  %b = simt.scratch {offset = 0} -> memref<2xi64>
  // expected-error @+1
  simt.tma_load %p, %m, %t, %i, %b, %i, %i {multicast} : i1, !simt.tensor_map, memref<64xf16>, i32, memref<2xi64>, i32, i32
  return
}

// -----

// CHECK: error: simt.tma_store has 0 coordinates, but needs 1 to 5
func.func @f(%m: !simt.tensor_map, %p: i1, %i: i32) {
  %t = simt.scratch {offset = 0} -> memref<64xf16>
  // expected-error @+1
  simt.tma_store %p, %m, %t, %i : i1, !simt.tensor_map, memref<64xf16>, i32
  return
}

// -----

// CHECK: error: simt.tma_wait has pending = 64, which must be from 0 to 63
func.func @f() {
  // expected-error @+1
  simt.tma_wait {pending = 64}
  return
}

// -----

// CHECK: error: simt.wgmma_descriptor has offset = 8, which must be a multiple of 16 from 0 to 262128
func.func @f(%i: i32) {
  %t = simt.scratch {offset = 0} -> memref<64xf16>
  // expected-error @+1
  %0 = simt.wgmma_descriptor %t, %i {leading_byte_offset = 0, offset = 8} : memref<64xf16>, i32 -> i64
  return
}

// -----

// CHECK: error: simt.wgmma accumulates f16 in f32, not in vector<4xi32>
func.func @f(%d: i64) {
  // expected-error @+1
  %0 = simt.wgmma %d, %d {input_type = f16} : i64, i64 -> vector<4xi32>
  return
}

// -----

// CHECK: error: simt.wgmma has n = 12, which must be a multiple of 8 from 8 to 256
func.func @f(%d: i64) {
  // expected-error @+1
  %0 = simt.wgmma %d, %d {input_type = f16} : i64, i64 -> vector<6xf32>
  return
}

// -----

// CHECK: error: simt.wgmma needs a descriptor or a vector<8xf16>, not vector<4xf16>
func.func @f(%a: vector<4xf16>, %d: i64) {
  // expected-error @+1
  %0 = simt.wgmma %a, %d {input_type = f16} : vector<4xf16>, i64 -> vector<4xf32>
  return
}

// -----

// CHECK: error: simt.wgmma transposes elements of 16 bits, not i8
func.func @f(%d: i64) {
  // expected-error @+1
  %0 = simt.wgmma %d, %d {input_type = i8, transpose_b} : i64, i64 -> vector<4xi32>
  return
}

// -----

// CHECK: error: simt.wgmma cannot multiply f64 on sm_90a
func.func private @k() attributes {mixr.target = "sm_90a", simt.threads = 128, simt.scratch_bytes = 0} {
  %d = arith.constant 0 : i64
  // expected-error @+1
  %0 = simt.wgmma %d, %d {input_type = f64} : i64, i64 -> vector<4xf32>
  return
}

// -----

// CHECK: error: simt.wgmma_wait must give the types that it takes
func.func @f(%v: vector<4xf32>) {
  // expected-error @+1
  %0 = simt.wgmma_wait %v {pending = 0} : vector<4xf32> -> vector<8xf32>
  return
}

// -----

// CHECK: error: the kernel @k needs an integer for simt.scratch_bytes
// expected-error @+1
func.func private @k() attributes {mixr.target = "sm_80", simt.threads = 32} {
  return
}

// -----

// CHECK: error: the kernel @k has simt.threads = 48, which must be a multiple of 32 from 32 to 1024
// expected-error @+1
func.func private @k() attributes {mixr.target = "sm_80", simt.threads = 48, simt.scratch_bytes = 0} {
  return
}

// -----

// CHECK: error: the kernel @k has simt.threads = 4, but a CPU task is one thread
// expected-error @+1
func.func private @k() attributes {mixr.target = "avx2", simt.threads = 4, simt.scratch_bytes = 0} {
  return
}

// -----

// CHECK: error: the kernel @k has simt.scratch_bytes = 1000000, which must be from 0 to 101376
// expected-error @+1
func.func private @k() attributes {mixr.target = "sm_80", simt.threads = 128, simt.scratch_bytes = 1000000} {
  return
}

// -----

// CHECK: error: the kernel @a-b needs a name of letters, digits and underscores, as a symbol in machine code
// expected-error @+1
func.func private @"a-b"() attributes {mixr.target = "sm_80", simt.threads = 128, simt.scratch_bytes = 0} {
  return
}

// -----

// CHECK: error: the kernel @k takes a tensor map, but sm_80 has no TMA
// expected-error @+1
func.func private @k(%m: !simt.tensor_map) attributes {mixr.target = "sm_80", simt.threads = 128, simt.scratch_bytes = 0} {
  return
}

// -----

// CHECK: error: the kernel @k needs a flat buffer of floats or signless integers, such as memref<8xf32>, not memref<2x4xf32>
// expected-error @+1
func.func private @k(%x: memref<2x4xf32>) attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 0} {
  return
}

// -----

// CHECK: error: host.alloc cannot be part of a simt kernel
func.func private @k() attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 0} {
  // expected-error @+1
  %0 = host.alloc -> memref<8xf32>
  return
}

// -----

// CHECK: error: arith.select cannot give a memref<8xf32>: a kernel's buffers are its arguments and simt.scratch
func.func private @k(%x: memref<8xf32>) attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 0} {
  %p = arith.constant true
  // expected-error @+1
  %0 = arith.select %p, %x, %x : memref<8xf32>
  return
}

// -----

// CHECK: error: arith.constant needs signless integers of 1, 8, 16, 32 or 64 bits, not i4
func.func private @k() attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 0} {
  // expected-error @+1
  %0 = arith.constant 1 : i4
  return
}

// -----

// CHECK: error: scf.for has a step that is not positive
func.func private @k() attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 0} {
  %i = arith.constant 0 : i32
  // expected-error @+1
  scf.for %j = %i to %i step %i : i32 {
  }
  return
}

// -----

// CHECK: error: scf.for must count in i32 or i64, not i8
func.func private @k() attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 0} {
  %i = arith.constant 1 : i8
  // expected-error @+1
  scf.for %j = %i to %i step %i : i8 {
  }
  return
}

// -----

// CHECK: error: scf.if must yield the types of its results from both regions
func.func private @k() attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 0} {
  %i = arith.constant 0 : i32
  %p = arith.constant true
  // expected-error @+1
  %0 = scf.if %p -> (i32) {
    scf.yield %i : i32
  } else {
    scf.yield %p : i1
  }
  return
}

// -----

// CHECK: error: vector.shuffle has a position = -1, which must be from 0 to 3
func.func private @k() attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 0} {
  %v = arith.constant dense<0.0> : vector<2xf32>
  // expected-error @+1
  %0 = vector.shuffle %v, %v [0, -1] : vector<2xf32>, vector<2xf32>
  return
}

// -----

// CHECK: error: vector.extract has a position = 2, which must be from 0 to 1
func.func private @k() attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 0} {
  %v = arith.constant dense<0.0> : vector<2xf32>
  // expected-error @+1
  %0 = vector.extract %v[2] : f32 from vector<2xf32>
  return
}

// -----

// CHECK: error: arith.extf needs a result that is wider than vector<2xf32>, not vector<2xf16>
func.func private @k() attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 0} {
  %v = arith.constant dense<0.0> : vector<2xf32>
  // expected-error @+1
  %0 = arith.extf %v : vector<2xf32> to vector<2xf16>
  return
}

// -----

// CHECK: error: arith.addf cannot compute in bf16 on avx2; extend it to f32
func.func private @k() attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 0} {
  %v = arith.constant dense<0.0> : vector<2xbf16>
  // expected-error @+1
  %0 = arith.addf %v, %v : vector<2xbf16>
  return
}

// -----

// CHECK: error: math.exp2 is an instruction of GPUs, for f32 only; use math.exp
func.func private @k() attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 0} {
  %v = arith.constant dense<0.0> : vector<2xf32>
  // expected-error @+1
  %0 = math.exp2 %v : vector<2xf32>
  return
}

// -----

// CHECK: error: arith.sitofp cannot cast vector<4xi32> to vector<2xf32>
func.func @f(%v: vector<4xi32>) {
  // expected-error @+1
  %0 = arith.sitofp %v : vector<4xi32> to vector<2xf32>
  return
}

// -----

// CHECK: error: arith.bitcast needs elements of one width, not i32 and f16
func.func @f(%v: vector<4xi32>) {
  // expected-error @+1
  %0 = arith.bitcast %v : vector<4xi32> to vector<4xf16>
  return
}

// -----

// CHECK: error: arith.select needs a condition and two values shaped like vector<4xi32>
func.func @f(%v: vector<4xi32>, %m: vector<2xi1>) {
  // expected-error @+1
  %0 = arith.select %m, %v, %v : vector<2xi1>, vector<4xi32>
  return
}

// -----

// CHECK: error: simt.direct_load_wait does not exist on gfx942
func.func private @k() attributes {mixr.target = "gfx942", simt.threads = 64, simt.scratch_bytes = 0} {
  // expected-error @+1
  simt.direct_load_wait {pending = 0}
  return
}

// -----

// CHECK: error: simt.direct_load needs a buffer of less than 2 GiB
func.func @f(%x: memref<1073741824xf16>, %i: i32) {
  %tile = simt.scratch {offset = 0} -> memref<512xf16>
  // expected-error @+1
  simt.direct_load %tile, %i, %x, %i {offsets = [0], tile_offsets = [0]} : memref<512xf16>, i32, memref<1073741824xf16>, i32
  return
}

// -----

// CHECK: error: simt.load_transposed gives 4 elements of 16 bits, not vector<4xf32>
func.func @f(%i: i32) {
  %tile = simt.scratch {offset = 0} -> memref<512xf32>
  // expected-error @+1
  %x = simt.load_transposed %tile, %i {offsets = [0]} : memref<512xf32>, i32 -> vector<4xf32>
  return
}
