// RUN: mixr-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: migraphx.reindex %x {map = affine_map<(d0, d1) -> ((d0 floordiv 2), ((d1 * -1) + 7))>} : <3x8xf32, 8x1> -> <6x8xf32, 8x1>
func.func @doubles_and_reverses(%x: !migraphx.shaped<3x8xf32, 8x1>) {
  %y = migraphx.reindex %x {map = affine_map<(i, j) -> (i floordiv 2, 7 - j)>} : <3x8xf32, 8x1> -> <6x8xf32, 8x1>
  return
}

// -----

func.func @leaves_its_input(%x: !migraphx.shaped<8xf32, 1>) {
  // expected-error @+1 {{may read positions 1 to 8 of axis 0 of 8xf32}}
  %y = migraphx.reindex %x {map = affine_map<(i) -> (8 - i)>} : <8xf32, 1> -> <8xf32, 1>
  return
}

// -----

func.func @has_the_wrong_rank(%x: !migraphx.shaped<8xf32, 1>) {
  // expected-error @+1 {{needs a map from the 1 axes of its result to the 1 of 8xf32}}
  %y = migraphx.reindex %x {map = affine_map<(i) -> (i, i)>} : <8xf32, 1> -> <8xf32, 1>
  return
}

// -----

func.func @divides_by_a_negative_number(%x: !migraphx.shaped<8xf32, 1>) {
  // expected-error @+1 {{needs a positive number to divide by}}
  %y = migraphx.reindex %x {map = affine_map<(i) -> (i mod -2)>} : <8xf32, 1> -> <8xf32, 1>
  return
}
