// RUN: mixr-opt %s -p 'keep-reference,specialize{past=0 length=5}' | mixr-opt | filecheck %s
// RUN: mixr-opt %s -p 'specialize{length=5}' | mixr-opt | filecheck %s --check-prefix=PARTLY
// RUN: mixr-opt %s --fuse | mixr-opt | filecheck %s --check-prefix=FUSED

// A slice cannot be empty, so it becomes a literal, as a size does. The reference follows.
// CHECK-LABEL: @positions(
// CHECK-SAME:  <0xf32, 1>, %new: !migraphx.shaped<5xf32, 1>
// CHECK-NOT:   mixr.dims
// CHECK:       migraphx.literal(dense<0.000000e+00> : tensor<1xf32>) : <0xf32, 1>
// CHECK:       migraphx.literal(dense<0> : tensor<1xi32>) : <1xi32, 1>
// CHECK-LABEL: @positions_reference(
// CHECK-SAME:  <0xf32, 1>, %new: !migraphx.shaped<5xf32, 1>

// PARTLY:      -> !migraphx.shaped<[past? + 5]xf32, 1>
// PARTLY-SAME: mixr.dims = {past = [0
// PARTLY-SAME: mixr.requires = [#migraphx.size<-past? + 507>]

// Given what the function requires, the gather stays within its table, so it is only a view.
// FUSED-NOT: kernel.at
// FUSED:     kernel.load %table_buffer[i]
// FUSED-NOT: kernel.at
func.func @positions(%cache: !migraphx.shaped<[past?]xf32, 1>, %new: !migraphx.shaped<[length]xf32, 1>, %table: !migraphx.shaped<512xf32, 1>) -> !migraphx.shaped<[past? + length]xf32, 1>
    attributes {mixr.dims = {length = [1, 16, 256], past = [0, 64]}, mixr.requires = [#migraphx.size<512 - past? - length>]} {
  %0 = migraphx.slice %table {axes = [0], starts = [0], ends = [#migraphx.size<past?>]} : <512xf32, 1> -> <[past?]xf32, 1>
  %1 = migraphx.dim {size = #migraphx.size<past?>} : <1xi32, 1>
  %2 = migraphx.iota {axis = 0} : <[length]xi32, 1>
  %3 = migraphx.add %2, %1 : <[length]xi32, 1>, <1xi32, 1> -> <[length]xi32, 1>
  %4 = migraphx.gather %table, %3 {axis = 0} : <512xf32, 1>, <[length]xi32, 1> -> <[length]xf32, 1>
  %5 = migraphx.add %cache, %0 : <[past?]xf32, 1>, <[past?]xf32, 1> -> <[past?]xf32, 1>
  %6 = migraphx.add %new, %4 : <[length]xf32, 1>, <[length]xf32, 1> -> <[length]xf32, 1>
  %7 = migraphx.concat %5, %6 {axis = 0} : <[past?]xf32, 1>, <[length]xf32, 1> -> <[past? + length]xf32, 1>
  return %7 : !migraphx.shaped<[past? + length]xf32, 1>
}
