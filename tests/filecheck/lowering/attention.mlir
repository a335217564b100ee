// RUN: mixr-opt %s --fuse | filecheck %s --check-prefix=KERNEL
// RUN: mixr-opt %s -p 'fuse,schedule{target=cpu}' | filecheck %s --check-prefix=CPU
// RUN: mixr-opt %s -p 'fuse,schedule{target=sm_90a}' | filecheck %s --check-prefix=GPU

// The bias is the first argument and the last operand.
func.func @attention(%bias: !migraphx.shaped<128x1024xf16, 0x1>, %q: !migraphx.shaped<128x64xf16, 64x1>,
    %k: !migraphx.shaped<64x1024xf16, 1x64>, %v: !migraphx.shaped<1024x32xf16, 32x1>)
    -> !migraphx.shaped<128x32xf16, 32x1> {
  %0 = migraphx.dot %q, %k : <128x64xf16, 64x1>, <64x1024xf16, 1x64> -> <128x1024xf16, 1024x1>
  %1 = migraphx.add %0, %bias : <128x1024xf16, 1024x1>, <128x1024xf16, 0x1> -> <128x1024xf16, 1024x1>
  %2 = migraphx.softmax %1 {axis = 1} : <128x1024xf16, 1024x1> -> <128x1024xf16, 1024x1>
  %3 = migraphx.dot %2, %v : <128x1024xf16, 1024x1>, <1024x32xf16, 32x1> -> <128x32xf16, 32x1>
  return %3 : !migraphx.shaped<128x32xf16, 32x1>
}

// KERNEL-DAG:  %[[Q:.*]] = host.buffer %q
// KERNEL-DAG:  %[[K:.*]] = host.buffer %k
// KERNEL-DAG:  %[[V:.*]] = host.buffer %v
// KERNEL-DAG:  %[[BIAS:.*]] = host.buffer %bias
// KERNEL:      kernel.attention {{.*}} columns = [32], depth = [64], keys = [1024], {{.*}} rows = [128], softmax} query {
// KERNEL-NEXT:   kernel.load %[[Q]] {at = "64*d0 + d3"}
// KERNEL:      } key {
// KERNEL-NEXT:   kernel.load %[[K]] {at = "64*d2 + d3"}
// KERNEL:      } value {
// KERNEL-NEXT:   kernel.load %[[V]] {at = "32*d2 + d1"}
// KERNEL:      } score {
// KERNEL:        kernel.load %[[BIAS]] {at = "d2"}
// KERNEL:        arith.addf %product
// KERNEL:      } epilogue {
// KERNEL:        arith.divf {{.*}}, %sum
// KERNEL-NOT:  kernel.{{contract|map_reduce}}

// CPU-LABEL: func.func private @attention_attention
// CPU:         simt.parallel
// CPU:         scf.for
// CPU:           math.fma
// CPU:           arith.cmpf ogt
// CPU:           arith.shli
// CPU:           math.fma
// CPU:         arith.divf
// CPU:         simt.store

// GPU-LABEL: func.func private @attention_attention
// GPU:         simt.tma_load
// GPU:         scf.for
// GPU:           simt.wgmma %
// GPU:           simt.shuffle_xor
// GPU:           math.exp
// The weights go from registers into the second product.
// GPU:           simt.wgmma {{.*}} : vector<8xf16>, i64
// GPU:         arith.divf
// GPU-LABEL: func.func @attention(
// GPU-NOT:     memref<131072x
