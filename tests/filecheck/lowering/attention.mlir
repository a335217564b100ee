// RUN: mixr-opt %s -p 'fuse,schedule{target=avx2}' | filecheck %s --check-prefix=CPU
// RUN: mixr-opt %s -p 'fuse,schedule{target=sm_90a}' | filecheck %s --check-prefix=GPU
// The checks follow the values. These run the same loop nests, which shows a wrong index too.
// RUN: mixr verify %s --target avx2 --simulate
// RUN: mixr verify %s --target sm_90a --simulate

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

// CPU:         func.func private @attention_attention({{.*}}, %[[BIAS:[0-9]+]]: memref<1024xf16>, %[[OUT:[0-9]+]]:
// CPU:         %[[LOG2E:.*]] = arith.constant 1.44269502 : f32
// CPU:         simt.parallel
// The products of a block of keys get their bias, and the greatest is kept.
// CPU:           math.fma
// CPU:           %[[NARROW:.*]] = simt.load %[[BIAS]],
// CPU-NEXT:      %[[WIDE:.*]] = arith.extf %[[NARROW]] :
// CPU-NEXT:      %[[SCORE:.*]] = arith.addf %{{.*}}, %[[WIDE]] :
// CPU-NEXT:      simt.store %[[SCORE]], %[[SCORES:[0-9]+]],
// CPU-NEXT:      %[[GREATER:.*]] = arith.cmpf ogt, %[[SCORE]], %[[SO_FAR:.*]] :
// CPU-NEXT:      arith.select %[[GREATER]], %[[SCORE]], %[[SO_FAR]] :
// The row's maximum moves on, and it is the shift unless it is still -inf.
// CPU:           %[[OLD:.*]] = simt.load %[[MAXIMA:[0-9]+]],
// CPU:           %[[MAX:.*]] = arith.select %{{.*}}, %{{.*}}, %[[OLD]] : f32
// CPU-NEXT:      simt.store %[[MAX]], %[[MAXIMA]],
// CPU:           %[[SHIFT:.*]] = arith.select %{{.*}}, %{{.*}}, %[[MAX]] : f32
// CPU-NEXT:      simt.store %[[SHIFT]], %[[SHIFTS:[0-9]+]],
// CPU-NEXT:      arith.subf %[[OLD]], %[[SHIFT]] :
// Each score is replaced by exp(score - shift), as a polynomial times a power of two.
// CPU:           %[[ITS_SHIFT:.*]] = simt.load %[[SHIFTS]],
// CPU:           %[[LOADED:.*]] = simt.load %[[SCORES]], %[[AT:[0-9]+]] {
// CPU-NEXT:      %[[ALL:.*]] = vector.broadcast %[[ITS_SHIFT]] :
// CPU-NEXT:      %[[GAP:.*]] = arith.subf %[[LOADED]], %[[ALL]] :
// CPU:           %[[CLAMPED:.*]] = arith.select %{{.*}}, %{{.*}}, %[[GAP]] :
// CPU-NEXT:      %[[LOG2ES:.*]] = vector.broadcast %[[LOG2E]] :
// CPU:           %[[WHOLE:.*]] = math.fma %[[CLAMPED]], %[[LOG2ES]],
// CPU:           %[[BITS:.*]] = arith.bitcast %[[WHOLE]] :
// CPU:           %[[EXPONENT:.*]] = arith.shli %[[BITS]],
// CPU-NEXT:      %[[POWER:.*]] = arith.bitcast %[[EXPONENT]] :
// CPU:           %[[WEIGHTS:.*]] = arith.mulf %{{.*}}, %[[POWER]] :
// CPU-NEXT:      simt.store %[[WEIGHTS]], %[[SCORES]], %[[AT]] {
// The second product reads those weights, and the result is divided by their sum once, at the end.
// CPU:           %[[WEIGHT:.*]] = simt.load %[[SCORES]], {{.*}} -> f32
// CPU-NEXT:      %[[REPEATED:.*]] = vector.broadcast %[[WEIGHT]] :
// CPU-NEXT:      math.fma %[[REPEATED]],
// CPU:           %[[FACTOR:.*]] = arith.divf
// CPU-NEXT:      %[[FACTORS:.*]] = vector.broadcast %[[FACTOR]] :
// CPU-NEXT:      %[[SCALED:.*]] = arith.mulf %{{.*}}, %[[FACTORS]] :
// CPU-NEXT:      %[[Y:.*]] = arith.truncf %[[SCALED]] :
// CPU:           simt.store %[[Y]], %[[OUT]],

// GPU:       func.func private @attention_attention(%[[Q:[0-9]+]]: !simt.tensor_map, %[[K:[0-9]+]]: !simt.tensor_map, %[[V:[0-9]+]]: !simt.tensor_map, %[[BIAS:[0-9]+]]:
// The producer brings each operand into a tile of its own, by TMA.
// GPU:         simt.tma_load %{{[0-9]+}}, %[[Q]], %[[Q_TILE:[0-9]+]],
// GPU:         simt.tma_load %{{[0-9]+}}, %[[K]], %[[K_TILE:[0-9]+]],
// GPU:         simt.tma_load %{{[0-9]+}}, %[[V]], %[[V_TILE:[0-9]+]],
// GPU:       } else {
// The consumer's loop carries the maximum, the sum, the result and the last block's weights.
// GPU:         scf.for {{.*}}, %[[OLD_MAX:[0-9]+]] = %{{[0-9]+}}, %[[OLD_SUM:[0-9]+]] = %{{[0-9]+}}, %[[RESULT:[0-9]+]] = %{{[0-9]+}}, %[[OLD_WEIGHTS:[0-9]+]] = %{{[0-9]+}})
// GPU:           %[[A:.*]] = simt.wgmma_descriptor %[[Q_TILE]], %{{.*}} {leading_byte_offset = 0, offset = 96}
// GPU-NEXT:      %[[B:.*]] = simt.wgmma_descriptor %[[K_TILE]], %{{.*}} {leading_byte_offset = 0, offset = 96}
// GPU-NEXT:      %[[STARTED:.*]] = simt.wgmma %[[A]], %[[B]],
// Those weights go from registers into the second product, which overlaps this block's softmax.
// GPU:           %[[HELD:[0-9]+]], %[[ACCUMULATOR:[0-9]+]] = simt.wgmma_fence %[[OLD_WEIGHTS]], %[[RESULT]] :
// GPU:           %[[FRAGMENT:.*]] = vector.shuffle %[[HELD]],
// GPU:           %[[VALUES:.*]] = simt.wgmma_descriptor %[[V_TILE]],
// GPU-NEXT:      simt.wgmma %[[FRAGMENT]], %[[VALUES]], %[[ACCUMULATOR]] {{.*}} : vector<8xf16>, i64
// GPU:           simt.load %[[BIAS]],
// GPU-NEXT:      %[[PRODUCT:.*]] = simt.wgmma_wait %[[STARTED]] {pending = 1}
// GPU:           %[[SCORES:.*]] = arith.addf %[[PRODUCT]],
// GPU:           simt.shuffle_xor %{{.*}} {lane_mask = 2}
// GPU:           %[[MAX:.*]] = arith.maximumf %{{.*}}, %[[OLD_MAX]] :
// GPU:           %[[SHIFT:.*]] = arith.select %{{.*}}, %{{.*}}, %[[MAX]] :
// GPU-NEXT:      %[[DROP:.*]] = arith.subf %[[OLD_MAX]], %[[SHIFT]] :
// GPU-NEXT:      %[[RESCALE:.*]] = math.exp %[[DROP]] fastmath<afn>
// GPU-NEXT:      %[[SHIFTS:.*]] = vector.shuffle %[[SHIFT]],
// GPU-NEXT:      %[[GAP:.*]] = arith.subf %[[SCORES]], %[[SHIFTS]] :
// GPU-NEXT:      %[[WEIGHTS:.*]] = math.exp %[[GAP]] fastmath<afn>
// GPU:           %[[SUM:.*]] = math.fma %[[OLD_SUM]], %[[RESCALE]],
// GPU-NEXT:      %[[DONE:[0-9]+]], %{{[0-9]+}} = simt.wgmma_wait %{{.*}}, %[[WEIGHTS]] {pending = 0}
// GPU:           %[[RESCALES:.*]] = vector.shuffle %[[RESCALE]],
// GPU-NEXT:      %[[RESCALED:.*]] = arith.mulf %[[DONE]], %[[RESCALES]] :
// GPU-NEXT:      scf.yield {{.*}}, %[[MAX]], %[[SUM]], %[[RESCALED]],
// GPU:         arith.divf
// The scores are never in memory.
// GPU:       func.func @attention(
// GPU-NOT:     memref<131072x
