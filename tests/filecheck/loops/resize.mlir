// RUN: mixr-opt %s --split-input-file -p lower-to-loops | filecheck %s

// Output oy stands for (2*oy - 1) / 4 in the source, and mixes the four pixels around that.
func.func @cubic(
    %image: !migraphx.shaped<3x4x6xf32, 24x6x1>
) -> !migraphx.shaped<3x8x12xf32, 96x12x1> {
  %large = migraphx.resize %image {mode = "cubic", scales = [1.0, 2.0, 2.0]}
      : <3x4x6xf32, 24x6x1> -> <3x8x12xf32, 96x12x1>
  return %large : !migraphx.shaped<3x8x12xf32, 96x12x1>
}

// CHECK:      func.func private @cubic_weight(%d: f64) -> f64 {
// CHECK-NEXT:   %c-0.75_f64 = arith.constant -7.500000e-01 : f64
// CHECK-NEXT:   %c0_f64 = arith.constant 0.000000e+00 : f64
// CHECK-NEXT:   %c1_f64 = arith.constant 1.000000e+00 : f64
// CHECK-NEXT:   %c1.25_f64 = arith.constant 1.250000e+00 : f64
// CHECK-NEXT:   %c2_f64 = arith.constant 2.000000e+00 : f64
// CHECK-NEXT:   %d_squared = arith.mulf %d, %d : f64
// CHECK-NEXT:   %curve = arith.mulf %c1.25_f64, %d_squared : f64
// CHECK-NEXT:   %curve_less_d = arith.subf %curve, %d : f64
// CHECK-NEXT:   %near = arith.subf %curve_less_d, %c1_f64 : f64
// CHECK-NEXT:   %to_two = arith.subf %c2_f64, %d : f64
// CHECK-NEXT:   %rest = arith.maximumf %to_two, %c0_f64 : f64
// CHECK-NEXT:   %rest_squared = arith.mulf %rest, %rest : f64
// CHECK-NEXT:   %far = arith.mulf %c-0.75_f64, %rest_squared : f64
// CHECK-NEXT:   %is_near = arith.cmpf ole, %d, %c1_f64 : f64
// CHECK-NEXT:   %lobe = arith.select %is_near, %near, %far : f64
// CHECK-NEXT:   %past_one = arith.subf %d, %c1_f64 : f64
// CHECK-NEXT:   %weight = arith.mulf %past_one, %lobe : f64
// CHECK-NEXT:   func.return %weight : f64
// CHECK-NEXT: }
// CHECK-NEXT: func.func @cubic(%image: memref<3x4x6xf32>, %output0: memref<3x8x12xf32>) attributes {mixr.results = 1 : i64} {
// CHECK-NEXT:   %c0 = arith.constant 0 : index
// CHECK-NEXT:   %c1 = arith.constant 1 : index
// CHECK-NEXT:   %c2 = arith.constant 2 : index
// CHECK-NEXT:   %c3 = arith.constant 3 : index
// CHECK-NEXT:   %c4 = arith.constant 4 : index
// CHECK-NEXT:   %c5 = arith.constant 5 : index
// CHECK-NEXT:   %c8 = arith.constant 8 : index
// CHECK-NEXT:   %c12 = arith.constant 12 : index
// CHECK-NEXT:   %c0_f32 = arith.constant 0.000000e+00 : f32
// CHECK-NEXT:   %c4_f64 = arith.constant 4.000000e+00 : f64
// CHECK-NEXT:   scf.for %c = %c0 to %c3 step %c1 {
// CHECK-NEXT:     scf.for %oy = %c0 to %c8 step %c1 {
// CHECK-NEXT:       %oy_x2 = arith.muli %oy, %c2 : index
// CHECK-NEXT:       %oy_x2_minus1 = arith.subi %oy_x2, %c1 : index
// CHECK-NEXT:       %oy_x2_minus1_i64 = arith.index_cast %oy_x2_minus1 : index to i64
// CHECK-NEXT:       %y_numerator = arith.sitofp %oy_x2_minus1_i64 : i64 to f64
// CHECK-NEXT:       %source_y = arith.divf %y_numerator, %c4_f64 : f64
// CHECK-NEXT:       %y_floor = math.floor %source_y : f64
// CHECK-NEXT:       %y_fraction = arith.subf %source_y, %y_floor : f64
// CHECK-NEXT:       %y_i64 = arith.fptosi %y_floor : f64 to i64
// CHECK-NEXT:       %pixel_y = arith.index_cast %y_i64 : i64 to index
// CHECK-NEXT:       scf.for %ox = %c0 to %c12 step %c1 {
// CHECK-NEXT:         %ox_x2 = arith.muli %ox, %c2 : index
// CHECK-NEXT:         %ox_x2_minus1 = arith.subi %ox_x2, %c1 : index
// CHECK-NEXT:         %ox_x2_minus1_i64 = arith.index_cast %ox_x2_minus1 : index to i64
// CHECK-NEXT:         %x_numerator = arith.sitofp %ox_x2_minus1_i64 : i64 to f64
// CHECK-NEXT:         %source_x = arith.divf %x_numerator, %c4_f64 : f64
// CHECK-NEXT:         %x_floor = math.floor %source_x : f64
// CHECK-NEXT:         %x_fraction = arith.subf %source_x, %x_floor : f64
// CHECK-NEXT:         %x_i64 = arith.fptosi %x_floor : f64 to i64
// CHECK-NEXT:         %pixel_x = arith.index_cast %x_i64 : i64 to index
// CHECK-NEXT:         %along_y = scf.for %ty = %c0 to %c4 step %c1 iter_args(%along_y_so_far = %c0_f32) -> (f32) {
// CHECK-NEXT:           %ty_minus1 = arith.subi %ty, %c1 : index
// CHECK-NEXT:           %ty_minus1_i64 = arith.index_cast %ty_minus1 : index to i64
// CHECK-NEXT:           %step_y = arith.sitofp %ty_minus1_i64 : i64 to f64
// CHECK-NEXT:           %offset_y = arith.subf %step_y, %y_fraction : f64
// CHECK-NEXT:           %distance_y = math.absf %offset_y : f64
// CHECK-NEXT:           %wy_f64 = func.call @cubic_weight(%distance_y) : (f64) -> f64
// CHECK-NEXT:           %wy = arith.truncf %wy_f64 : f64 to f32
// CHECK-NEXT:           %tap_y = arith.addi %pixel_y, %ty_minus1 : index
// CHECK-NEXT:           %tap_y_nonneg = arith.maxsi %tap_y, %c0 : index
// CHECK-NEXT:           %iy = arith.minsi %tap_y_nonneg, %c3 : index
// CHECK-NEXT:           %along_x = scf.for %tx = %c0 to %c4 step %c1 iter_args(%along_x_so_far = %c0_f32) -> (f32) {
// CHECK-NEXT:             %tx_minus1 = arith.subi %tx, %c1 : index
// CHECK-NEXT:             %tx_minus1_i64 = arith.index_cast %tx_minus1 : index to i64
// CHECK-NEXT:             %step_x = arith.sitofp %tx_minus1_i64 : i64 to f64
// CHECK-NEXT:             %offset_x = arith.subf %step_x, %x_fraction : f64
// CHECK-NEXT:             %distance_x = math.absf %offset_x : f64
// CHECK-NEXT:             %wx_f64 = func.call @cubic_weight(%distance_x) : (f64) -> f64
// CHECK-NEXT:             %wx = arith.truncf %wx_f64 : f64 to f32
// CHECK-NEXT:             %tap_x = arith.addi %pixel_x, %tx_minus1 : index
// CHECK-NEXT:             %tap_x_nonneg = arith.maxsi %tap_x, %c0 : index
// CHECK-NEXT:             %ix = arith.minsi %tap_x_nonneg, %c5 : index
// CHECK-NEXT:             %image_elem = memref.load %image[%c, %iy, %ix] : memref<3x4x6xf32>
// CHECK-NEXT:             %product = arith.mulf %wx, %image_elem : f32
// CHECK-NEXT:             %along_x_next = arith.addf %along_x_so_far, %product : f32
// CHECK-NEXT:             scf.yield %along_x_next : f32
// CHECK-NEXT:           }
// CHECK-NEXT:           %product_1 = arith.mulf %wy, %along_x : f32
// CHECK-NEXT:           %along_y_next = arith.addf %along_y_so_far, %product_1 : f32
// CHECK-NEXT:           scf.yield %along_y_next : f32
// CHECK-NEXT:         }
// CHECK-NEXT:         memref.store %along_y, %output0[%c, %oy, %ox] : memref<3x8x12xf32>
// CHECK-NEXT:       }
// CHECK-NEXT:     }
// CHECK-NEXT:   }
// CHECK-NEXT:   func.return
// CHECK-NEXT: }

// -----

// Some outputs lie on a pixel. The tap beside it then has weight zero, and does not exist.
func.func @linear(
    %line: !migraphx.shaped<3xf32, 1>
) -> !migraphx.shaped<7xf32, 1> {
  %long = migraphx.resize %line {mode = "linear", sizes = [7], coordinate_transformation_mode = "align_corners"}
      : <3xf32, 1> -> <7xf32, 1>
  return %long : !migraphx.shaped<7xf32, 1>
}

// CHECK:      func.func private @linear_weight(%d: f64) -> f64 {
// CHECK-NEXT:   %c0_f64 = arith.constant 0.000000e+00 : f64
// CHECK-NEXT:   %c1_f64 = arith.constant 1.000000e+00 : f64
// CHECK-NEXT:   %slope = arith.subf %c1_f64, %d : f64
// CHECK-NEXT:   %weight = arith.maximumf %slope, %c0_f64 : f64
// CHECK-NEXT:   func.return %weight : f64
// CHECK-NEXT: }
// CHECK-NEXT: func.func @linear(%line: memref<3xf32>, %output0: memref<7xf32>) attributes {mixr.results = 1 : i64} {
// CHECK-NEXT:   %c0 = arith.constant 0 : index
// CHECK-NEXT:   %c1 = arith.constant 1 : index
// CHECK-NEXT:   %c2 = arith.constant 2 : index
// CHECK-NEXT:   %c7 = arith.constant 7 : index
// CHECK-NEXT:   %c0_f32 = arith.constant 0.000000e+00 : f32
// CHECK-NEXT:   %c3.553e-15_f32 = arith.constant 3.55271368e-15 : f32
// CHECK-NEXT:   %c3_f64 = arith.constant 3.000000e+00 : f64
// CHECK-NEXT:   scf.for %ox = %c0 to %c7 step %c1 {
// CHECK-NEXT:     %ox_i64 = arith.index_cast %ox : index to i64
// CHECK-NEXT:     %x_numerator = arith.sitofp %ox_i64 : i64 to f64
// CHECK-NEXT:     %source_x = arith.divf %x_numerator, %c3_f64 : f64
// CHECK-NEXT:     %x_floor = math.floor %source_x : f64
// CHECK-NEXT:     %x_whole = arith.mulf %x_floor, %c3_f64 : f64
// CHECK-NEXT:     %x_remainder = arith.subf %x_numerator, %x_whole : f64
// CHECK-NEXT:     %x_fraction = arith.divf %x_remainder, %c3_f64 : f64
// CHECK-NEXT:     %x_i64 = arith.fptosi %x_floor : f64 to i64
// CHECK-NEXT:     %pixel_x = arith.index_cast %x_i64 : i64 to index
// CHECK-NEXT:     %along_x = scf.for %tx = %c0 to %c2 step %c1 iter_args(%along_x_so_far = %c0_f32) -> (f32) {
// CHECK-NEXT:       %tx_i64 = arith.index_cast %tx : index to i64
// CHECK-NEXT:       %step_x = arith.sitofp %tx_i64 : i64 to f64
// CHECK-NEXT:       %offset_x = arith.subf %step_x, %x_fraction : f64
// CHECK-NEXT:       %distance_x = math.absf %offset_x : f64
// CHECK-NEXT:       %wx_f64 = func.call @linear_weight(%distance_x) : (f64) -> f64
// CHECK-NEXT:       %wx = arith.truncf %wx_f64 : f64 to f32
// CHECK-NEXT:       %tap_x = arith.addi %pixel_x, %tx : index
// CHECK-NEXT:       %tap_x_nonneg = arith.maxsi %tap_x, %c0 : index
// CHECK-NEXT:       %ix = arith.minsi %tap_x_nonneg, %c2 : index
// CHECK-NEXT:       %wx_size = math.absf %wx : f32
// CHECK-NEXT:       %tx_exists = arith.cmpf uge, %wx_size, %c3.553e-15_f32 : f32
// CHECK-NEXT:       %along_x_1 = scf.if %tx_exists -> (f32) {
// CHECK-NEXT:         %line_elem = memref.load %line[%ix] : memref<3xf32>
// CHECK-NEXT:         %product = arith.mulf %wx, %line_elem : f32
// CHECK-NEXT:         %along_x_next = arith.addf %along_x_so_far, %product : f32
// CHECK-NEXT:         scf.yield %along_x_next : f32
// CHECK-NEXT:       } else {
// CHECK-NEXT:         scf.yield %along_x_so_far : f32
// CHECK-NEXT:       }
// CHECK-NEXT:       scf.yield %along_x_1 : f32
// CHECK-NEXT:     }
// CHECK-NEXT:     memref.store %along_x, %output0[%ox] : memref<7xf32>
// CHECK-NEXT:   }
// CHECK-NEXT:   func.return
// CHECK-NEXT: }

// -----

// A nearest resize has no weights. A tie rounds down.
func.func @nearest(
    %line: !migraphx.shaped<4xf32, 1>
) -> !migraphx.shaped<2xf32, 1> {
  %short = migraphx.resize %line {sizes = [2]}
      : <4xf32, 1> -> <2xf32, 1>
  return %short : !migraphx.shaped<2xf32, 1>
}

// CHECK:      func.func @nearest(%line: memref<4xf32>, %output0: memref<2xf32>) attributes {mixr.results = 1 : i64} {
// CHECK-NEXT:   %c0 = arith.constant 0 : index
// CHECK-NEXT:   %c1 = arith.constant 1 : index
// CHECK-NEXT:   %c2 = arith.constant 2 : index
// CHECK-NEXT:   %c3 = arith.constant 3 : index
// CHECK-NEXT:   %c4 = arith.constant 4 : index
// CHECK-NEXT:   %c0.5_f64 = arith.constant 5.000000e-01 : f64
// CHECK-NEXT:   %c2_f64 = arith.constant 2.000000e+00 : f64
// CHECK-NEXT:   scf.for %ox = %c0 to %c2 step %c1 {
// CHECK-NEXT:     %ox_x4 = arith.muli %ox, %c4 : index
// CHECK-NEXT:     %ox_x4_plus1 = arith.addi %ox_x4, %c1 : index
// CHECK-NEXT:     %ox_x4_plus1_i64 = arith.index_cast %ox_x4_plus1 : index to i64
// CHECK-NEXT:     %x_numerator = arith.sitofp %ox_x4_plus1_i64 : i64 to f64
// CHECK-NEXT:     %source_x = arith.divf %x_numerator, %c2_f64 : f64
// CHECK-NEXT:     %x_minus_half = arith.subf %source_x, %c0.5_f64 : f64
// CHECK-NEXT:     %x_rounded = math.ceil %x_minus_half : f64
// CHECK-NEXT:     %x_i64 = arith.fptosi %x_rounded : f64 to i64
// CHECK-NEXT:     %pixel_x = arith.index_cast %x_i64 : i64 to index
// CHECK-NEXT:     %pixel_x_nonneg = arith.maxsi %pixel_x, %c0 : index
// CHECK-NEXT:     %ix = arith.minsi %pixel_x_nonneg, %c3 : index
// CHECK-NEXT:     %line_elem = memref.load %line[%ix] : memref<4xf32>
// CHECK-NEXT:     memref.store %line_elem, %output0[%ox] : memref<2xf32>
// CHECK-NEXT:   }
// CHECK-NEXT:   func.return
// CHECK-NEXT: }
