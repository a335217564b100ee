// RUN: mixr-opt %s --classify-axes | filecheck %s

// The rhs is the same for each p. Within m, i has the greater stride and goes first.
func.func @a_shared_rhs_makes_the_batch_rows(%a: memref<64xf32>, %b: memref<64xf32>, %c: memref<256xf32>) {
  kernel.contract batch(p: 2, i: 8, j: 16) k(r: 4) lhs {
    %x = kernel.load %a[8*i + 4*p + r] : memref<64xf32>
    kernel.yield %x : f32
  } rhs {
    %y = kernel.load %b[16*r + j] : memref<64xf32>
    kernel.yield %y : f32
  } epilogue(%acc: f32) {
    kernel.store %acc, %c[128*p + 16*i + j] : memref<256xf32>
  }
  return
}

// CHECK-LABEL: @a_shared_rhs_makes_the_batch_rows(
// CHECK:       kernel.contract m(m0: 8, m1: 2) n(n: 16) k(k: 4) lhs {
// CHECK-NEXT:    %a_1 = kernel.load %a[8*m0 + 4*m1 + k] : memref<64xf32>
// CHECK-NEXT:    kernel.yield %a_1 : f32
// CHECK-NEXT:  } rhs {
// CHECK-NEXT:    %b_1 = kernel.load %b[16*k + n] : memref<64xf32>
// CHECK-NEXT:    kernel.yield %b_1 : f32
// CHECK-NEXT:  } epilogue(%acc: f32) {
// CHECK-NEXT:    kernel.store %acc, %c[128*m1 + 16*m0 + n] : memref<256xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  func.return

// Both operands depend on p.
func.func @a_true_batch_stays(%a: memref<64xf32>, %b: memref<128xf32>, %c: memref<256xf32>) {
  kernel.contract batch(p: 2) m(i: 8) n(j: 16) k(r: 4) lhs {
    %x = kernel.load %a[32*p + 4*i + r] : memref<64xf32>
    kernel.yield %x : f32
  } rhs {
    %y = kernel.load %b[64*p + 16*r + j] : memref<128xf32>
    kernel.yield %y : f32
  } epilogue(%acc: f32) {
    kernel.store %acc, %c[128*p + 16*i + j] : memref<256xf32>
  }
  return
}

// CHECK-LABEL: @a_true_batch_stays(
// CHECK:       kernel.contract batch(p: 2) m(i: 8) n(j: 16) k(r: 4) lhs {
// CHECK-NEXT:    %x = kernel.load %a[32*p + 4*i + r] : memref<64xf32>
// CHECK-NEXT:    kernel.yield %x : f32
// CHECK-NEXT:  } rhs {
// CHECK-NEXT:    %y = kernel.load %b[64*p + 16*r + j] : memref<128xf32>
// CHECK-NEXT:    kernel.yield %y : f32
// CHECK-NEXT:  } epilogue(%acc: f32) {
// CHECK-NEXT:    kernel.store %acc, %c[128*p + 16*i + j] : memref<256xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  func.return

// Neither operand depends on e, but moving it to m would leave n too short to combine.
func.func @a_combined_run_stays_whole(%a: memref<64xf32>, %b: memref<8xf32>, %c: memref<32xf32>) {
  kernel.contract m(i: 16) n(j: 2, e: 16) k(r: 4) lhs {
    %x = kernel.load %a[4*i + r] : memref<64xf32>
    kernel.yield %x : f32
  } rhs {
    %y = kernel.load %b[2*r + j] : memref<8xf32>
    kernel.yield %y : f32
  } epilogue(%acc: f32) {
    kernel.store addf %acc, %c[2*i + j] : memref<32xf32>
  }
  return
}

// CHECK-LABEL: @a_combined_run_stays_whole(
// CHECK:       kernel.contract m(i: 16) n(j: 2, e: 16) k(r: 4) lhs {
// CHECK-NEXT:    %x = kernel.load %a[4*i + r] : memref<64xf32>
// CHECK-NEXT:    kernel.yield %x : f32
// CHECK-NEXT:  } rhs {
// CHECK-NEXT:    %y = kernel.load %b[2*r + j] : memref<8xf32>
// CHECK-NEXT:    kernel.yield %y : f32
// CHECK-NEXT:  } epilogue(%acc: f32) {
// CHECK-NEXT:    kernel.store addf %acc, %c[2*i + j] : memref<32xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  func.return

// Two heads h share their keys and values, so they become further queries.
func.func @grouped_queries(%qs: memref<256xf32>, %ks: memref<512xf32>, %out: memref<256xf32>) {
  kernel.attention batch(h: 2, i: 8, e: 16) seq_kv(j: 32) head_dim(c: 16) softmax query {
    %x = kernel.load %qs[128*h + 16*i + c] : memref<256xf32>
    kernel.yield %x : f32
  } key {
    %x = kernel.load %ks[16*j + c] : memref<512xf32>
    kernel.yield %x : f32
  } value {
    %x = kernel.load %ks[16*j + e] : memref<512xf32>
    kernel.yield %x : f32
  } score(%qk: f32) {
    kernel.yield %qk : f32
  } epilogue(%acc: f32, %row_max: f32, %row_sum: f32) {
    kernel.store %acc, %out[128*h + 16*i + e] : memref<256xf32>
  }
  return
}

// CHECK-LABEL: @grouped_queries(
// CHECK:       kernel.attention seq_q(q0: 2, q1: 8) head_dim_v(dv: 16) seq_kv(kv: 32) head_dim(d: 16) softmax query {
// CHECK-NEXT:    %qs_1 = kernel.load %qs[128*q0 + 16*q1 + d] : memref<256xf32>
// CHECK-NEXT:    kernel.yield %qs_1 : f32
// CHECK-NEXT:  } key {
// CHECK-NEXT:    %ks_1 = kernel.load %ks[16*kv + d] : memref<512xf32>
// CHECK-NEXT:    kernel.yield %ks_1 : f32
// CHECK-NEXT:  } value {
// CHECK-NEXT:    %ks_2 = kernel.load %ks[16*kv + dv] : memref<512xf32>
// CHECK-NEXT:    kernel.yield %ks_2 : f32
// CHECK-NEXT:  } score(%qk: f32) {
// CHECK-NEXT:    kernel.yield %qk : f32
// CHECK-NEXT:  } epilogue(%acc: f32, %row_max: f32, %row_sum: f32) {
// CHECK-NEXT:    kernel.store %acc, %out[128*q0 + 16*q1 + dv] : memref<256xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  func.return
