// RUN: mixr-opt %s -p 'fuse,schedule{target=cpu}' | filecheck %s --check-prefix=CPU
// RUN: mixr-opt %s -p 'fuse,schedule{target=sm_90a}' | filecheck %s --check-prefix=GPU
// RUN: mixr-opt %s -p 'fuse,schedule{target=sm_80}' | filecheck %s --check-prefix=SM80
// RUN: mixr-opt %s -p 'fuse,schedule{target=gfx942}' | filecheck %s --check-prefix=GFX942

// B is stored transposed, and a bias and a relu follow.
func.func @dot(%a: !migraphx.shaped<256x512xf16, 512x1>, %b: !migraphx.shaped<512x128xf16, 1x512>,
    %bias: !migraphx.shaped<256x128xf16, 0x1>) -> !migraphx.shaped<256x128xf16, 128x1> {
  %0 = migraphx.dot %a, %b : <256x512xf16, 512x1>, <512x128xf16, 1x512> -> <256x128xf16, 128x1>
  %1 = migraphx.add %0, %bias : <256x128xf16, 128x1>, <256x128xf16, 0x1> -> <256x128xf16, 128x1>
  %2 = migraphx.relu %1 : <256x128xf16, 128x1> -> <256x128xf16, 128x1>
  return %2 : !migraphx.shaped<256x128xf16, 128x1>
}

// CPU-LABEL: func.func private @dot_contract
// CPU:         simt.parallel
// CPU:         scf.for
// CPU:           math.fma {{.*}} : vector<{{[0-9]+}}xf32>
// CPU:         arith.maximumf
// CPU:         simt.store
// CPU-LABEL: func.func @dot(
// CPU:         host.launch {{.*}} kernel = @dot_contract
// CPU-NEXT:    host.result

// GPU-LABEL: func.func private @dot_contract
// GPU:         scf.for
// GPU:           simt.tma_load
// GPU:         scf.for
// GPU:           simt.mbarrier_wait
// GPU:           simt.wgmma {{.*}} {input_type = f16}
// GPU:         simt.wgmma_wait {{.*}} {pending = 0}
// GPU:         arith.maximumf
// GPU:         simt.{{store|tma_store}}
// GPU-LABEL: func.func @dot(
// GPU:         host.launch {{.*}} kernel = @dot_contract
// GPU-NEXT:    host.result

// In lockstep, a step starts to fill a later stage, and has one barrier.
// SM80:      scf.for
// SM80:        simt.async_copy
// SM80:        simt.async_copy_commit
// SM80:        simt.load_matrix
// SM80:        simt.mma {{.*}} "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
// SM80:        simt.async_copy_wait
// SM80-NEXT:   simt.barrier
// SM80-NOT:    simt.barrier

// Without asynchronous copies, the next tiles wait in registers while this step multiplies.
// GFX942:      scf.for
// GFX942:        %[[NEXT:.*]] = simt.load {{.*}} memref<131072xf16>
// GFX942:        simt.mma {{.*}} "mfma.f32.16x16x16f16"
// GFX942:        simt.store %[[NEXT]],
// GFX942:        simt.barrier
// GFX942-NOT:    simt.barrier
