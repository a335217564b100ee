// RUN: mixr-opt %s -p 'fuse,schedule{target=cpu}' | filecheck %s --check-prefix=BEFORE
// RUN: mixr-opt %s -p 'fuse,schedule{target=cpu},expand-math' | filecheck %s --check-prefix=CPU
// RUN: mixr-opt %s -p 'fuse,schedule{target=sm_90a},expand-math' | filecheck %s --check-prefix=GPU

// BEFORE:  math.tanh
// BEFORE:  math.erf
// BEFORE:  arith.truncf {{.*}}bf16

// The host rounds to bf16 with integers. The GPU has an instruction for it.
// CPU-NOT: math.{{tanh|erf|exp }}
// CPU-NOT: arith.truncf
// CPU:     simt.store
// GPU-NOT: math.{{tanh|erf}}
// GPU:     arith.truncf {{.*}}bf16
func.func @f(%x: !migraphx.shaped<4xf32, 1>) -> !migraphx.shaped<4xbf16, 1> {
  %0 = migraphx.tanh %x : <4xf32, 1> -> <4xf32, 1>
  %1 = migraphx.erf %0 : <4xf32, 1> -> <4xf32, 1>
  %2 = migraphx.convert %1 : <4xf32, 1> to <4xbf16, 1>
  return %2 : !migraphx.shaped<4xbf16, 1>
}
