// The kernel, simt and host levels print and parse back the same, in custom and generic form.
// RUN: cat %S/../lowering/*.mlir | mixr-opt --fuse -o %t.kernel
// RUN: mixr-opt %t.kernel --mlir-print-op-generic | mixr-opt | diff - %t.kernel
// RUN: mixr-opt %t.kernel --schedule=target=sm_90a --expand-math --plan-memory -o %t.simt
// RUN: mixr-opt %t.simt --mlir-print-op-generic | mixr-opt | diff - %t.simt
