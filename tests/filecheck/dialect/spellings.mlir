// RUN: mixr-opt %s | mixr-opt | filecheck %s
// RUN: mixr-opt %s --mlir-print-op-generic | mixr-opt | filecheck %s

// Other spellings that rocMLIR's files use. Each prints in today's form.

// CHECK-LABEL: func.func @spellings
func.func @spellings(%a: !migraphx.shaped<2x3xf32, 3x1>, %i: !migraphx.shaped<2x3xi8, 3x1>) {
  // CHECK-NEXT: migraphx.add %a, %a : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %0 = migraphx.add(%a, %a) : (!migraphx.shaped<2x3xf32, 3x1>, !migraphx.shaped<2x3xf32, 3x1>) -> !migraphx.shaped<2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.mul %a, %a : <2x3xf32, 3x1>, <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %1 = migraphx.mul %a,
      %a: !migraphx.shaped<2x3xf32, 3x1>,
      <2x3xf32, 3x1> -> !migraphx.shaped<2x3xf32, 3x1> loc("model.onnx":1:2)
  // CHECK-NEXT: migraphx.softmax %a {axis = 1} :
  %2 = migraphx.softmax %a{axis = 1 : i64} : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  // CHECK-NEXT: migraphx.transpose %a {permutation = [1, 0]} :
  %3 = migraphx.transpose %a {permutation = [1 : i64, 0]} : <2x3xf32, 3x1> -> <3x2xf32, 1x3>
  // CHECK-NEXT: migraphx.multibroadcast %a {out_dyn_dims = [], out_lens = [9]} :
  %4 = migraphx.multibroadcast %a {out_dyn_dims = [], out_lens = [9]} : <2x3xf32, 3x1> -> <1x2x3xf32, 0x3x1>
  // CHECK-NEXT: migraphx.convert %a {target_type = 1} : <2x3xf32, 3x1> to <2x3xf16, 0x1>
  %5 = migraphx.convert %a {target_type = 1 : i64} : !migraphx.shaped<2x3xf32, 3x1> to <2x3xf16, 0x1>
  // CHECK-NEXT: migraphx.unpack %i {axis = 0, isUnsigned = true} :
  %6 = migraphx.unpack %i {axis = 0 : i64, isUnsigned = true} : <2x3xi8, 3x1> -> <4x3xi8, 3x1>
  // CHECK-NEXT: migraphx.literal(dense<3> : tensor<1xi8>) : <1xi8, 1>
  %7 = migraphx.literal (dense<3> : tensor<1xi8>) : !migraphx.shaped<1xi8, 1>
  // CHECK-NEXT: migraphx.literal(dense<3> : tensor<1xi8>) : <1xi8, 0>
  %8 = migraphx.literal() {value = dense<3> : tensor<1xi8>} : () -> <1xi8, 0>
  return
}

// CHECK-LABEL: func.func private @marks
// CHECK-SAME:  {mhal.read_access}
// CHECK-SAME:  {func.write_access}
// CHECK-SAME:  attributes {rock.kernel = "mixr", rock.arch = "gfx90a:sramecc+:xnack-", rock.enable_splitk_for_tuning}
func.func private @marks(%a: !migraphx.shaped<2x3xf32, 3x1> {mhal.read_access}) -> (!migraphx.shaped<2x3xf32, 3x1> {func.write_access})
    attributes {rock.kernel = "mixr", rock.arch = "gfx90a:sramecc+:xnack-", rock.enable_splitk_for_tuning} {
  // CHECK-NEXT: migraphx.reshape %a {dims = [2, 3]} : <2x3xf32, 3x1> -> <2x3xf32, 3x1>
  %0 = "migraphx.reshape"(%a) {dims = [2, 3]} : (!migraphx.shaped<2x3xf32, 3x1>) -> !migraphx.shaped<2x3xf32, 3x1>
  return %0 : !migraphx.shaped<2x3xf32, 3x1>
}

// CHECK-LABEL: func.func @wrapper
// CHECK-NEXT:  %token, %r = mhal.launch @marks (%a) : (!migraphx.shaped<2x3xf32, 3x1>) -> !migraphx.shaped<2x3xf32, 3x1>
// CHECK-NEXT:  mhal.await %token : !mhal.token
func.func @wrapper(%a: !migraphx.shaped<2x3xf32, 3x1>) -> !migraphx.shaped<2x3xf32, 3x1> {
  %token, %r = mhal.launch @marks (%a) : (!migraphx.shaped<2x3xf32, 3x1>) -> !migraphx.shaped<2x3xf32, 3x1>
  mhal.await %token : !mhal.token
  return %r : !migraphx.shaped<2x3xf32, 3x1>
}

// CHECK-LABEL: func.func @aliases_and_foreign_attributes
// CHECK-SAME:  attributes {features = #rock<GemmFeatures mfma|dot>}
!four = !migraphx.shaped<4xf32, 1>
func.func @aliases_and_foreign_attributes(%a: !four loc(#at)) attributes {features = #rock<GemmFeatures mfma|dot>} {
  // CHECK-NEXT: migraphx.neg %a : <4xf32, 1> -> <4xf32, 1>
  %0 = migraphx.neg %a : !four -> !four loc(#at)
  return
}
#at = loc("model.onnx":1:2)
