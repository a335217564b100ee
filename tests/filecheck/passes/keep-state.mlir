// RUN: mixr-opt %s -p 'keep-state{capacity=32},cse' | mixr-opt | filecheck %s

!past = !migraphx.shaped<[past?]x8xf32, 8x1>
!row = !migraphx.shaped<1x8xf32, 8x1>
!present = !migraphx.shaped<[past? + 1]x8xf32, 8x1>
!scores = !migraphx.shaped<1x[past? + 1]xf32, [past? + 1]x1>
!keys = !migraphx.shaped<8x[past? + 1]xf32, 1x8>

// The softmax masks the free rows. The last product need not, since both its factors are 0 there.
// CHECK:      @attend(%[[CACHE:.*]]: !migraphx.shaped<32x8xf32, 8x1>, %[[ROW:.*]]: !migraphx.shaped<1x8xf32, 8x1>, %{{.*}}: !migraphx.shaped<1xi32, 1>)
// CHECK-SAME: !migraphx.shaped<32x8xf32, 8x1> {mixr.overwrites = 0
// CHECK-SAME: mixr.inputs = ["past_key_values.0", "x", "mixr.lengths"]
// CHECK:      %[[NEW:.*]] = migraphx.scatter_none %[[CACHE]], %{{.*}}, %[[ROW]]
// CHECK:      migraphx.less
// CHECK:      %[[MASKED:.*]] = migraphx.where
// CHECK-NEXT: %[[WEIGHTS:.*]] = migraphx.softmax %[[MASKED]]
// CHECK-NEXT: %[[Y:.*]] = migraphx.dot %[[WEIGHTS]], %[[NEW]]
// CHECK-NEXT: return %[[Y]], %[[NEW]]
func.func @attend(%past: !past, %x: !row) -> (!row, !present)
    attributes {mixr.inputs = ["past_key_values.0", "x"], mixr.outputs = ["y", "present.0"]} {
  %present = migraphx.concat %past, %x {axis = 0} : !past, !row -> !present
  %keys = migraphx.transpose %present {permutation = [1, 0]} : !present -> !keys
  %scores = migraphx.dot %x, %keys : !row, !keys -> !scores
  %weights = migraphx.softmax %scores {axis = 1} : !scores -> !scores
  %y = migraphx.dot %weights, %present : !scores, !present -> !row
  return %y, %present : !row, !present
}
