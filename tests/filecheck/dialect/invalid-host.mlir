// The first command fails unless each error is on its marked line.
// RUN: mixr-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: error: host.buffer needs a memref<8xf32> for 8xf32, but has a memref<4xf32>
func.func @f(%a: !migraphx.shaped<8xf32, 1>) {
  // expected-error @+1
  %0 = host.buffer %a : !migraphx.shaped<8xf32, 1> -> memref<4xf32>
  return
}

// -----

// CHECK: error: host.buffer needs an argument of its function
func.func @f() {
  %0 = host.fill {pattern = "fixed"} -> !migraphx.shaped<8xf32, 1>
  // expected-error @+1
  %1 = host.buffer %0 : !migraphx.shaped<8xf32, 1> -> memref<8xf32>
  return
}

// -----

// CHECK: error: host.alloc needs a flat buffer of floats or signless integers, such as memref<8xf32>, not memref<2x4xf32>
func.func @f() {
  // expected-error @+1
  %0 = host.alloc -> memref<2x4xf32>
  return
}

// -----

// CHECK: error: host.alloc has offset = 4, which must be a multiple of 16 from 0 to 9223372036854775775
func.func @f() {
  // expected-error @+1
  %0 = host.alloc {offset = 4} -> memref<8xf32>
  return
}

// -----

// CHECK: error: host.constant holds 16 bytes, which is not a memref<8xf32>
func.func @f() {
  // expected-error @+1
  %0 = host.constant {value = dense<1.0> : tensor<4xf32>} -> memref<8xf32>
  return
}

// -----

// CHECK: error: host.result needs the buffer of a host.alloc that is not constant
func.func @f(%a: !migraphx.shaped<8xf32, 1>) {
  %0 = host.buffer %a : !migraphx.shaped<8xf32, 1> -> memref<8xf32>
  // expected-error @+1
  %1 = host.result %0 : memref<8xf32> -> !migraphx.shaped<8xf32, 1>
  return
}

// -----

// CHECK: error: host.result must be returned by its function
func.func @f() {
  %0 = host.alloc -> memref<8xf32>
  // expected-error @+1
  %1 = host.result %0 : memref<8xf32> -> !migraphx.shaped<8xf32, 1>
  return
}

// -----

// CHECK: error: host.tensor_map has 0 strides, but needs one for each of its 2 axes except the innermost
func.func @f() {
  %0 = host.alloc -> memref<4096xf16>
  // expected-error @+1
  %1 = host.tensor_map %0 {box = [64, 1], shape = [64, 64], strides = []} : memref<4096xf16> -> !simt.tensor_map
  return
}

// -----

// CHECK: error: host.tensor_map has a stride in bytes = 136, which must be a multiple of 16 from 0 to 1099511627760
func.func @f() {
  %0 = host.alloc -> memref<4096xf16>
  // expected-error @+1
  %1 = host.tensor_map %0 {box = [64, 1], shape = [64, 8], strides = [68]} : memref<4096xf16> -> !simt.tensor_map
  return
}

// -----

// CHECK: error: host.tensor_map is out of bounds: it reaches element 4159 of a memref<4096xf16>
func.func @f() {
  %0 = host.alloc -> memref<4096xf16>
  // expected-error @+1
  %1 = host.tensor_map %0 {box = [64, 1], shape = [64, 65], strides = [64]} : memref<4096xf16> -> !simt.tensor_map
  return
}

// -----

// CHECK: error: host.tensor_map has 2 axes, but a box of 1
func.func @f() {
  %0 = host.alloc -> memref<4096xf16>
  // expected-error @+1
  %1 = host.tensor_map %0 {box = [64], shape = [64, 64], strides = [64]} : memref<4096xf16> -> !simt.tensor_map
  return
}

// -----

// CHECK: error: host.tensor_map has a box with rows of 64 bytes, not 128
func.func @f() {
  %0 = host.alloc -> memref<4096xf16>
  // expected-error @+1
  %1 = host.tensor_map %0 {box = [32, 1], shape = [64, 64], strides = [64]} : memref<4096xf16> -> !simt.tensor_map
  return
}

// -----

// CHECK: error: host.tensor_map has a side of its box = 300, which must be from 1 to 256
func.func @f() {
  %0 = host.alloc -> memref<4096xf16>
  // expected-error @+1
  %1 = host.tensor_map %0 {box = [64, 300], shape = [64, 64], strides = [64]} : memref<4096xf16> -> !simt.tensor_map
  return
}

// -----

// CHECK: error: host.tensor_map needs steps, lower and upper for each axis between the channels and the batch
func.func @f() {
  %0 = host.alloc -> memref<4096xf16>
  // expected-error @+1
  %1 = host.tensor_map %0 {box = [64, 8], shape = [64, 8, 8], steps = [1], strides = [64, 512]} : memref<4096xf16> -> !simt.tensor_map
  return
}

// -----

// CHECK: error: host.tensor_map has a step = 9, which must be from 1 to 8
func.func @f() {
  %0 = host.alloc -> memref<4096xf16>
  // expected-error @+1
  %1 = host.tensor_map %0 {box = [64, 8], lower = [0], shape = [64, 8, 8], steps = [9], strides = [64, 512], upper = [0]} : memref<4096xf16> -> !simt.tensor_map
  return
}

// -----

// CHECK: error: host.tensor_map has no pixel from 8 up to 8
func.func @f() {
  %0 = host.alloc -> memref<4096xf16>
  // expected-error @+1
  %1 = host.tensor_map %0 {box = [64, 8], lower = [8], shape = [64, 8, 8], steps = [1], strides = [64, 512], upper = [0]} : memref<4096xf16> -> !simt.tensor_map
  return
}

// -----

// CHECK: error: host.launch has blocks = 0, which must be from 1 to 9223372036854775807
func.func @f() {
  %0 = host.alloc -> memref<8xf32>
  // expected-error @+1
  host.launch %0 {blocks = 0, kernel = @k} : memref<8xf32>
  return
}

// -----

// CHECK: error: host.launch names @k, but this module has no such kernel
func.func @f() {
  %0 = host.alloc -> memref<8xf32>
  // expected-error @+1
  host.launch %0 {blocks = 1, kernel = @k} : memref<8xf32>
  return
}

// -----

// CHECK: error: host.launch runs a kernel for avx2, so its function needs mixr.target = "avx2"
func.func private @k(%x: memref<8xf32>) attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 0} {
  %i = arith.constant 0 : i32
  %v = arith.constant 0.0 : f32
  simt.store %v, %x, %i {offsets = [0]} : f32, memref<8xf32>, i32
  return
}
func.func @f(%a: !migraphx.shaped<8xf32, 1>) {
  %0 = host.alloc -> memref<8xf32>
  // expected-error @+1
  host.launch %0 {blocks = 1, kernel = @k} : memref<8xf32>
  return
}

// -----

// CHECK: error: host.launch has 2 arguments, but @k takes 1
func.func private @k(%x: memref<8xf32>) attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 0} {
  %i = arith.constant 0 : i32
  %v = arith.constant 0.0 : f32
  simt.store %v, %x, %i {offsets = [0]} : f32, memref<8xf32>, i32
  return
}
func.func @f(%a: !migraphx.shaped<8xf32, 1>) attributes {mixr.target = "avx2"} {
  %0 = host.alloc -> memref<8xf32>
  // expected-error @+1
  host.launch %0, %0 {blocks = 1, kernel = @k} : memref<8xf32>, memref<8xf32>
  return
}

// -----

// CHECK: error: host.launch has a memref<4xf32> as argument 0, but @k takes a memref<8xf32>
func.func private @k(%x: memref<8xf32>) attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 0} {
  %i = arith.constant 0 : i32
  %v = arith.constant 0.0 : f32
  simt.store %v, %x, %i {offsets = [0]} : f32, memref<8xf32>, i32
  return
}
func.func @f(%a: !migraphx.shaped<8xf32, 1>) attributes {mixr.target = "avx2"} {
  %0 = host.alloc -> memref<4xf32>
  // expected-error @+1
  host.launch %0 {blocks = 1, kernel = @k} : memref<4xf32>
  return
}

// -----

// CHECK: error: host.launch writes argument 0, which is read-only
func.func private @k(%x: memref<8xf32>) attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 0} {
  %i = arith.constant 0 : i32
  %v = arith.constant 0.0 : f32
  simt.store %v, %x, %i {offsets = [0]} : f32, memref<8xf32>, i32
  return
}
func.func @f(%a: !migraphx.shaped<8xf32, 1>) attributes {mixr.target = "avx2"} {
  %0 = host.buffer %a {constant} : !migraphx.shaped<8xf32, 1> -> memref<8xf32>
  // expected-error @+1
  host.launch %0 {blocks = 1, kernel = @k} : memref<8xf32>
  return
}

// -----

// CHECK: error: host.launch writes the constant argument 0, so it must be init
func.func private @k(%x: memref<8xf32>) attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 0} {
  %i = arith.constant 0 : i32
  %v = arith.constant 0.0 : f32
  simt.store %v, %x, %i {offsets = [0]} : f32, memref<8xf32>, i32
  return
}
func.func @f(%a: !migraphx.shaped<8xf32, 1>) attributes {mixr.target = "avx2"} {
  %0 = host.alloc {constant} -> memref<8xf32>
  // expected-error @+1
  host.launch %0 {blocks = 1, kernel = @k} : memref<8xf32>
  return
}

// -----

// CHECK: error: host.launch is init, so it runs before the workspace of argument 0 exists
func.func private @k(%x: memref<8xf32>) attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 0} {
  %i = arith.constant 0 : i32
  %v = arith.constant 0.0 : f32
  simt.store %v, %x, %i {offsets = [0]} : f32, memref<8xf32>, i32
  return
}
func.func @f(%a: !migraphx.shaped<8xf32, 1>) attributes {mixr.target = "avx2"} {
  %0 = host.alloc -> memref<8xf32>
  // expected-error @+1
  host.launch %0 {blocks = 1, kernel = @k, init} : memref<8xf32>
  return
}

// -----

// CHECK: error: host.launch has blocks = 2147483648, which must be from 1 to 536870911
func.func private @k(%x: memref<8xf32>) attributes {mixr.target = "sm_80", simt.threads = 128, simt.scratch_bytes = 0} {
  %i = arith.constant 0 : i32
  %v = arith.constant 0.0 : f32
  simt.store %v, %x, %i {offsets = [0]} : f32, memref<8xf32>, i32
  return
}
func.func @f(%a: !migraphx.shaped<8xf32, 1>) attributes {mixr.target = "sm_80"} {
  %0 = host.alloc -> memref<8xf32>
  // expected-error @+1
  host.launch %0 {blocks = 2147483648, kernel = @k} : memref<8xf32>
  return
}

// -----

// CHECK: error: host.launch has 3 blocks, which do not make clusters of 2
func.func private @k(%x: memref<8xf32>) attributes {mixr.target = "sm_90a", simt.threads = 128, simt.scratch_bytes = 0} {
  simt.cluster_barrier () {blocks = 2}
  return
}
func.func @f(%a: !migraphx.shaped<8xf32, 1>) attributes {mixr.target = "sm_90a"} {
  %0 = host.alloc -> memref<8xf32>
  // expected-error @+1
  host.launch %0 {blocks = 3, kernel = @k} : memref<8xf32>
  return
}

// -----

// CHECK: error: host.launch writes argument 0, so it cannot pass that twice
func.func private @k(%x: memref<8xf32>, %y: memref<8xf32>) attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 0} {
  %i = arith.constant 0 : i32
  %v = simt.load %y, %i {offsets = [0]} : memref<8xf32>, i32 -> f32
  simt.store %v, %x, %i {offsets = [0]} : f32, memref<8xf32>, i32
  return
}
func.func @f(%a: !migraphx.shaped<8xf32, 1>) attributes {mixr.target = "avx2"} {
  %0 = host.alloc -> memref<8xf32>
  // expected-error @+1
  host.launch %0, %0 {blocks = 1, kernel = @k} : memref<8xf32>, memref<8xf32>
  return
}

// -----

// CHECK: error: host.alloc overlaps the buffer at {{.*}}, which is live at the same time
func.func private @k(%x: memref<8xf32>) attributes {mixr.target = "avx2", simt.threads = 1, simt.scratch_bytes = 0} {
  %i = arith.constant 0 : i32
  %v = arith.constant 0.0 : f32
  simt.store %v, %x, %i {offsets = [0]} : f32, memref<8xf32>, i32
  return
}
func.func @f(%a: !migraphx.shaped<8xf32, 1>) attributes {mixr.target = "avx2"} {
  %0 = host.alloc {offset = 0} -> memref<8xf32>
  // expected-error @+1
  %1 = host.alloc {offset = 16} -> memref<8xf32>
  host.launch %0 {blocks = 1, kernel = @k} : memref<8xf32>
  host.launch %1 {blocks = 1, kernel = @k} : memref<8xf32>
  host.launch %0 {blocks = 1, kernel = @k} : memref<8xf32>
  return
}

// -----

// CHECK: error: simt.tma_store has 3 coordinates, but the tensor map at {{.*}} has 2 axes
func.func private @k(%m: !simt.tensor_map) attributes {mixr.target = "sm_90a", simt.threads = 128, simt.scratch_bytes = 256} {
  %i = arith.constant 0 : i32
  %p = arith.constant true
  %t = simt.scratch {offset = 0} -> memref<64xf16>
  // expected-error @+1
  simt.tma_store %p, %m, %t, %i, %i, %i, %i : i1, !simt.tensor_map, memref<64xf16>, i32, i32, i32, i32
  return
}
func.func @f(%a: !migraphx.shaped<8xf32, 1>) attributes {mixr.target = "sm_90a"} {
  %0 = host.alloc -> memref<4096xf16>
  %1 = host.tensor_map %0 {box = [64, 1], shape = [64, 64], strides = [64]} : memref<4096xf16> -> !simt.tensor_map
  host.launch %1 {blocks = 1, kernel = @k} : !simt.tensor_map
  return
}

// -----

// CHECK: error: simt.tma_store has a memref<64xf32>, but the tensor map at {{.*}} is of f16
func.func private @k(%m: !simt.tensor_map) attributes {mixr.target = "sm_90a", simt.threads = 128, simt.scratch_bytes = 256} {
  %i = arith.constant 0 : i32
  %p = arith.constant true
  %t = simt.scratch {offset = 0} -> memref<64xf32>
  // expected-error @+1
  simt.tma_store %p, %m, %t, %i, %i, %i : i1, !simt.tensor_map, memref<64xf32>, i32, i32, i32
  return
}
func.func @f(%a: !migraphx.shaped<8xf32, 1>) attributes {mixr.target = "sm_90a"} {
  %0 = host.alloc -> memref<4096xf16>
  %1 = host.tensor_map %0 {box = [64, 1], shape = [64, 64], strides = [64]} : memref<4096xf16> -> !simt.tensor_map
  host.launch %1 {blocks = 1, kernel = @k} : !simt.tensor_map
  return
}

// -----

// CHECK: error: simt.tma_store has a memref<32xf16>, but the tensor map at {{.*}} moves 64 elements
func.func private @k(%m: !simt.tensor_map) attributes {mixr.target = "sm_90a", simt.threads = 128, simt.scratch_bytes = 256} {
  %i = arith.constant 0 : i32
  %p = arith.constant true
  %t = simt.scratch {offset = 0} -> memref<32xf16>
  // expected-error @+1
  simt.tma_store %p, %m, %t, %i, %i, %i : i1, !simt.tensor_map, memref<32xf16>, i32, i32, i32
  return
}
func.func @f(%a: !migraphx.shaped<8xf32, 1>) attributes {mixr.target = "sm_90a"} {
  %0 = host.alloc -> memref<4096xf16>
  %1 = host.tensor_map %0 {box = [64, 1], shape = [64, 64], strides = [64]} : memref<4096xf16> -> !simt.tensor_map
  host.launch %1 {blocks = 1, kernel = @k} : !simt.tensor_map
  return
}

// -----

// CHECK: error: host.fill has pattern = 'zeros', which must be one of fixed, list, int, float
func.func @f() {
  // expected-error @+1
  %0 = host.fill {pattern = "zeros"} -> !migraphx.shaped<8xf32, 1>
  return
}

// -----

// CHECK: error: host.fill needs values for the pattern 'list'
func.func @f() {
  // expected-error @+1
  %0 = host.fill {pattern = "list"} -> !migraphx.shaped<8xf32, 1>
  return
}

// -----

// CHECK: error: host.fill has nibbles in bytes, not in f32
func.func @f() {
  // expected-error @+1
  %0 = host.fill {pattern = "fixed", nibbles} -> !migraphx.shaped<8xf32, 1>
  return
}

// -----

// CHECK: error: host.run needs a last operand of the type of each result
func.func @f() {
  %0 = host.fill {pattern = "fixed"} -> !migraphx.shaped<8xf32, 1>
  // expected-error @+1
  %1 = host.run %0 {function = @g} : !migraphx.shaped<8xf32, 1> -> !migraphx.shaped<4xf32, 1>
  return
}

// -----

// CHECK: error: host.verify compares !migraphx.shaped<8xf32, 1> with !migraphx.shaped<4xf32, 1>
func.func @f() {
  %0 = host.fill {pattern = "fixed"} -> !migraphx.shaped<8xf32, 1>
  %1 = host.fill {pattern = "fixed"} -> !migraphx.shaped<4xf32, 1>
  // expected-error @+1
  host.verify %0, %1 {absolute = 1.0, relative = 1.0, report = "off", rms = 1.0} : !migraphx.shaped<8xf32, 1>, !migraphx.shaped<4xf32, 1>
  return
}

// -----

// CHECK: error: host.verify has report = 'never', which must be one of always, failure, summary, off
func.func @f() {
  %0 = host.fill {pattern = "fixed"} -> !migraphx.shaped<8xf32, 1>
  %1 = host.fill {pattern = "fixed"} -> !migraphx.shaped<8xf32, 1>
  // expected-error @+1
  host.verify %0, %1 {absolute = 1.0, relative = 1.0, report = "never", rms = 1.0} : !migraphx.shaped<8xf32, 1>, !migraphx.shaped<8xf32, 1>
  return
}

// -----

// CHECK: error: host.print needs buffers from host.fill, host.run or host.reference
func.func @f(%a: !migraphx.shaped<8xf32, 1>) {
  // expected-error @+1
  host.print %a : !migraphx.shaped<8xf32, 1>
  return
}

// -----

// CHECK: error: host.alloc overwrites argument 0, so it must be the only buffer of that
func.func @f(%a: !migraphx.shaped<8xf32, 1>) -> !migraphx.shaped<8xf32, 1> {
  %0 = host.buffer %a : !migraphx.shaped<8xf32, 1> -> memref<8xf32>
  // expected-error @+1
  %1 = host.alloc {overwrites = 0} -> memref<8xf32>
  %2 = host.result %1 : memref<8xf32> -> !migraphx.shaped<8xf32, 1>
  return %2 : !migraphx.shaped<8xf32, 1>
}

// -----

// CHECK: error: kernel.store writes to a buffer that the same kernel reads; only elementwise work
func.func @f(%a: !migraphx.shaped<8xf32, 1>) -> !migraphx.shaped<8xf32, 1> {
  %x = host.alloc {overwrites = 0} -> memref<8xf32>
  kernel.map_reduce rows(i: 7) {
    %0 = kernel.load %x[i + 1] : memref<8xf32>
    // expected-error @+1
    kernel.store %0, %x[i] : memref<8xf32>
  }
  %1 = host.result %x : memref<8xf32> -> !migraphx.shaped<8xf32, 1>
  return %1 : !migraphx.shaped<8xf32, 1>
}
