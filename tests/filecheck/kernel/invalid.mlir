// RUN: mixr-opt %s --split-input-file --verify-diagnostics | filecheck %s
// Each fault is reported at the line of the op that has it.

// CHECK: error: a size cannot be negative, and this one is -3
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  // expected-error @+1
  kernel.map_reduce rows(i: -3) {
    %0 = kernel.load %x[i] : memref<8xf32>
    kernel.store %0, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: expected a size, such as 256
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  // expected-error @+1
  kernel.map_reduce rows(i: j) {
    %0 = kernel.load %x[i] : memref<8xf32>
    kernel.store %0, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.map_reduce needs a size from 1 to 2^62, but has i: 0
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  // expected-error @+1
  kernel.map_reduce rows(i: 0) {
    %0 = kernel.load %x[i] : memref<8xf32>
    kernel.store %0, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.map_reduce declares the axis 'i' twice
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  // expected-error @+1
  kernel.map_reduce rows(i: 8) columns(i: 2) {
    %0 = kernel.load %x[i] : memref<8xf32>
    kernel.store %0, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: expected the body region, or axes of rows, columns, reduced
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  // expected-error @+1
  kernel.map_reduce m(i: 8) {
    %0 = kernel.load %x[i] : memref<8xf32>
    kernel.store %0, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.map_reduce stores nothing
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  // expected-error @+1
  kernel.map_reduce rows(i: 8) {
    %0 = kernel.load %x[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: expected ']' after the offset
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    // expected-error @+1
    %0 = kernel.load %x[hello world] : memref<8xf32>
    kernel.store %0, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: an index cannot multiply two axes
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    // expected-error @+1
    %0 = kernel.load %x[i * i] : memref<8xf32>
    kernel.store %0, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: floordiv needs a positive constant, not 0
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    // expected-error @+1
    %0 = kernel.load %x[i floordiv 0] : memref<8xf32>
    kernel.store %0, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: expected a check of the form '0 <= index < size'
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    // expected-error @+1
    %0 = kernel.load %x[i] if i > 3 : memref<8xf32>
    kernel.store %0, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.load uses the undeclared axis 'j'; the kernel has i
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    // expected-error @+1
    %0 = kernel.load %x[i + j] : memref<8xf32>
    kernel.store %0, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.within uses the undeclared axis 'j'
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    %0 = kernel.load %x[i] : memref<8xf32>
    // expected-error @+1
    %1 = kernel.within 0 <= j < 2
    kernel.store %0, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.index has an index that needs over 62 bits
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    %0 = kernel.load %x[i] : memref<8xf32>
    // expected-error @+1
    %1 = kernel.index 4611686018427387904*i : i64
    kernel.store %0, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.index needs a result of type i32 or i64, not f32
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    // expected-error @+1
    %0 = kernel.index i : f32
    kernel.store %0, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.load is out of bounds: at i = 7 it reaches element 8 of memref<8xf32>
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    // expected-error @+1
    %0 = kernel.load %x[i + 1] : memref<8xf32>
    kernel.store %0, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.load is out of bounds: at i = 0 it reaches element -1 of memref<8xf32>
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    // expected-error @+1
    %0 = kernel.load %x[i - 1] if 0 <= i < 7 : memref<8xf32>
    kernel.store %0, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.load is out of bounds: at i = 4 it reaches element 8
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    // expected-error @+1
    %0 = kernel.load %x[4*(i floordiv 2) + i mod 2] if 0 <= i < 5 : memref<8xf32>
    kernel.store %0, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.load cannot read f16 from memref<8xf32>
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    // expected-error @+1
    %0 = "kernel.load"(%x) <{offset = #kernel.expr<i>}> : (memref<8xf32>) -> f16
  }
  return
}

// -----

// CHECK: error: kernel.load needs a flat buffer such as memref<64xf32>, not memref<2x4xf32>
func.func @f(%x: memref<2x4xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    // expected-error @+1
    %0 = kernel.load %x[i] : memref<2x4xf32>
    kernel.store %0, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.load must be directly inside a kernel op
func.func @f(%x: memref<8xf32>) {
  // expected-error @+1
  %0 = kernel.load %x[0] : memref<8xf32>
  return
}

// -----

// CHECK: error: kernel.store is out of bounds: at i = 4 it reaches element 8
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    %0 = kernel.load %x[i] : memref<8xf32>
    // expected-error @+1
    kernel.store %0, %y[2*i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.store overlaps: element 0 is written at i = 0 and at i = 1
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    %0 = kernel.load %x[i] : memref<8xf32>
    // expected-error @+1
    kernel.store %0, %y[i floordiv 2] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.store overlaps: element 2 is written at i = 0, j = 2 and at i = 1, j = 0
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 2, j: 3) {
    %0 = kernel.load %x[i] : memref<8xf32>
    // expected-error @+1
    kernel.store %0, %y[2*i + j] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.store overlaps: element 0 is written at i = 0, j = 0 and at i = 0, j = 1
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) columns(j: 2) {
    %0 = kernel.load %x[i] : memref<8xf32>
    // expected-error @+1
    kernel.store %0, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.store overlaps: element 3 is written at i = 3 by an earlier store, and here at i = 0
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 4) {
    %0 = kernel.load %x[i] : memref<8xf32>
    kernel.store %0, %y[i] : memref<8xf32>
    // expected-error @+1
    kernel.store %0, %y[i + 3] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.store writes to a buffer that the same kernel reads
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    %0 = kernel.load %x[i] : memref<8xf32>
    // expected-error @+1
    kernel.store %0, %x[7 - i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.store cannot write to a host.constant, which is read-only
func.func @f(%x: memref<8xf32>) {
  %y = host.constant {value = dense<0.0> : tensor<8xf32>} -> memref<8xf32>
  kernel.map_reduce rows(i: 8) {
    %0 = kernel.load %x[i] : memref<8xf32>
    // expected-error @+1
    kernel.store %0, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.store cannot write i32 to memref<8xf32>
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    %p = arith.constant 3 : i32
    // expected-error @+1
    "kernel.store"(%p, %y) <{offset = #kernel.expr<i>}> : (i32, memref<8xf32>) -> ()
  }
  return
}

// -----

// CHECK: error: kernel.store depends on r, but the body region may depend only on the axes of rows, columns
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) reduced(r: 8) {
    %0 = kernel.load %x[r] : memref<8xf32>
    // expected-error @+1
    kernel.store %0, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.store can have a combiner in kernel.contract only
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    %0 = kernel.load %x[i] : memref<8xf32>
    // expected-error @+1
    kernel.store addf %0, %y[0] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: 'subf' is not a combiner; use addf, mulf,
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) reduced(r: 8) {
    %0 = kernel.load %x[r] : memref<8xf32>
    // expected-error @+1
    %1 = kernel.reduce subf %0 over(r) : f32
  }
  return
}

// -----

// CHECK: error: kernel.reduce cannot combine f32 values by addi
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) reduced(r: 8) {
    %0 = kernel.load %x[r] : memref<8xf32>
    // expected-error @+1
    %1 = kernel.reduce addi %0 over(r) : f32
  }
  return
}

// -----

// CHECK: error: kernel.reduce binds 'i', which is not one of the kernel's reduced axes
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) reduced(r: 8) {
    %0 = kernel.load %x[i] : memref<8xf32>
    // expected-error @+1
    %1 = kernel.reduce addf %0 over(i) : f32
  }
  return
}

// -----

// CHECK: error: kernel.reduce binds 'r' twice
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) reduced(r: 8) {
    %0 = kernel.load %x[r] : memref<8xf32>
    // expected-error @+1
    %1 = kernel.reduce addf %0 over(r, r) : f32
  }
  return
}

// -----

// CHECK: error: kernel.reduce has a result that depends on j; it may depend only on rows
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce columns(j: 4) reduced(r: 4) {
    %0 = kernel.load %x[j + r] : memref<8xf32>
    // expected-error @+1
    %1 = kernel.reduce addf %0 over(r) : f32
  }
  return
}

// -----

// CHECK: error: kernel.at has a position that may be past the end of r; clamp it by arith.minui with 7
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) reduced(r: 8) {
    %0 = kernel.load %x[r] : memref<8xf32>
    %p = kernel.index i + 1 : i32
    // expected-error @+1
    %1 = kernel.at %0[r = %p] : f32, i32
  }
  return
}

// -----

// CHECK: error: kernel.at needs a position of type i32 or i64, not f32
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) reduced(r: 8) {
    %0 = kernel.load %x[r] : memref<8xf32>
    // expected-error @+1
    %1 = kernel.at %0[r = %0] : f32, f32
  }
  return
}

// -----

// CHECK: error: kernel.at cannot gather from the result of a kernel.reduce
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) reduced(r: 8) {
    %0 = kernel.load %x[r] : memref<8xf32>
    %p = arith.constant 3 : i32
    %1 = kernel.reduce addf %0 over(r) : f32
    // expected-error @+1
    %2 = kernel.at %1[r = %p] : f32, i32
  }
  return
}

// -----

// CHECK: error: arith.negf uses a value from outside its region
func.func @f(%s: f32, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    // expected-error @+1
    %0 = arith.negf %s : f32
    kernel.store %0, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: host.alloc cannot be inside a kernel
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    // expected-error @+1
    %0 = host.alloc -> memref<8xf32>
  }
  return
}

// -----

// CHECK: error: arith.constant has the type vector<2xf32>
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    // expected-error @+1
    %0 = arith.constant dense<1.0> : vector<2xf32>
  }
  return
}

// -----

// CHECK: error: arith.extf casts floats to wider floats, not f32 to f16
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    %0 = kernel.load %x[i] : memref<8xf32>
    // expected-error @+1
    %1 = arith.extf %0 : f32 to f16
    kernel.store %0, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: math.exp computes in f32 or f64 inside a kernel, not in f16
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    %0 = kernel.load %x[i] : memref<8xf32>
    %1 = arith.truncf %0 : f32 to f16
    // expected-error @+1
    %2 = math.exp %1 : f16
    kernel.store %0, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.yield must give no value in the body region
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.map_reduce rows(i: 8) {
    %0 = kernel.load %x[i] : memref<8xf32>
    kernel.store %0, %y[i] : memref<8xf32>
    // expected-error @+1
    kernel.yield %0 : f32
  }
  return
}

// -----

// CHECK: error: kernel.yield must give one value in the lhs region
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.contract m(i: 8) k(k: 8) lhs {
    // expected-error @+1
    kernel.yield
  } rhs {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } epilogue(%acc: f32) {
    kernel.store %acc, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.yield depends on i, but the rhs region may depend only on the axes of batch, n, k
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.contract m(i: 8) k(k: 8) lhs {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } rhs {
    %0 = kernel.load %x[i] : memref<8xf32>
    // expected-error @+1
    kernel.yield %0 : f32
  } epilogue(%acc: f32) {
    kernel.store %acc, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.store cannot be in the lhs region
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.contract m(i: 8) k(k: 8) lhs {
    %0 = kernel.load %x[i] : memref<8xf32>
    // expected-error @+1
    kernel.store %0, %y[i] : memref<8xf32>
    kernel.yield %0 : f32
  } rhs {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } epilogue(%acc: f32) {
    kernel.store %acc, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.reduce can be in kernel.map_reduce only
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.contract m(i: 8) k(k: 8) lhs {
    %0 = kernel.load %x[i] : memref<8xf32>
    // expected-error @+1
    %1 = kernel.reduce addf %0 over(k) : f32
    kernel.yield %1 : f32
  } rhs {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } epilogue(%acc: f32) {
    kernel.store %acc, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.contract has 2 arguments in its epilogue region, which takes %acc
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  // expected-error @+1
  kernel.contract m(i: 8) k(k: 8) lhs {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } rhs {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } epilogue(%acc: f32, %more: f32) {
    kernel.store %acc, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.contract cannot accumulate products of f32 and i8 in f32
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  // expected-error @+1
  kernel.contract m(i: 8) k(k: 8) lhs {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } rhs {
    %0 = arith.constant 1 : i8
    kernel.yield %0 : i8
  } epilogue(%acc: f32) {
    kernel.store %acc, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.contract accumulates in f32, f64, i32 or i64, not in f16
func.func @f(%x: memref<8xf32>, %y: memref<8xf16>) {
  // expected-error @+1
  kernel.contract m(i: 8) k(k: 8) lhs {
    %0 = arith.constant 1.0 : f16
    kernel.yield %0 : f16
  } rhs {
    %0 = arith.constant 1.0 : f16
    kernel.yield %0 : f16
  } epilogue(%acc: f16) {
    kernel.store %acc, %y[i] : memref<8xf16>
  }
  return
}

// -----

// CHECK: error: kernel.contract can be tf32 only with f32 factors
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  // expected-error @+1
  kernel.contract m(i: 8) tf32 lhs {
    %0 = arith.constant 1.0 : f16
    kernel.yield %0 : f16
  } rhs {
    %0 = arith.constant 1.0 : f16
    kernel.yield %0 : f16
  } epilogue(%acc: f32) {
    kernel.store %acc, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.contract uses the undeclared axis 'j'
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  // expected-error @+1
  kernel.contract m(i: 8) if 0 <= j < 3 lhs {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } rhs {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } epilogue(%acc: f32) {
    kernel.store %acc, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.store combines over (j), which its offset lacks; those must be the last axes of m or of n
func.func @f(%x: memref<8xf32>, %z: memref<128xf32>) {
  kernel.contract m(j: 16, i: 8) n(e: 16) lhs {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } rhs {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } epilogue(%acc: f32) {
    // expected-error @+1
    kernel.store addf %acc, %z[16*i + e] : memref<128xf32>
  }
  return
}

// -----

// CHECK: error: kernel.contract Expected 3 regions, but got 1
func.func @f() {
  // expected-error @+1
  "kernel.contract"() ({
    kernel.yield
  }) : () -> ()
  return
}

// -----

// CHECK: error: kernel.attention needs a score of type f32, not f16
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  // expected-error @+1
  kernel.attention seq_q(i: 8) seq_kv(j: 8) softmax query {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } key {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } value {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } score(%qk: f32) {
    %0 = arith.constant 1.0 : f16
    kernel.yield %0 : f16
  } epilogue(%acc: f32, %max: f32, %sum: f32) {
    kernel.store %acc, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.attention cannot accumulate products of f32 and f64 in f32
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  // expected-error @+1
  kernel.attention seq_q(i: 8) seq_kv(j: 8) softmax query {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } key {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } value {
    %0 = arith.constant 1.0 : f64
    kernel.yield %0 : f64
  } score(%qk: f32) {
    kernel.yield %qk : f32
  } epilogue(%acc: f32, %max: f32, %sum: f32) {
    kernel.store %acc, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.attention needs epilogue arguments that are all f32 or all f64
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  // expected-error @+1
  kernel.attention seq_q(i: 8) seq_kv(j: 8) softmax query {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } key {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } value {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } score(%qk: f32) {
    kernel.yield %qk : f32
  } epilogue(%acc: f32, %max: f16, %sum: f32) {
    kernel.store %acc, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.attention has no row maximum or row sum to use, since it has no softmax
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  // expected-error @+1
  kernel.attention seq_q(i: 8) query {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } key {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } value {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } score(%qk: f32) {
    kernel.yield %qk : f32
  } epilogue(%acc: f32, %max: f32, %sum: f32) {
    kernel.store %sum, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.yield depends on i, but the value region may depend only on the axes of batch, seq_kv, head_dim_v
func.func @f(%x: memref<8xf32>, %y: memref<8xf32>) {
  kernel.attention seq_q(i: 8) seq_kv(j: 8) softmax query {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } key {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } value {
    %0 = kernel.load %x[i] : memref<8xf32>
    // expected-error @+1
    kernel.yield %0 : f32
  } score(%qk: f32) {
    kernel.yield %qk : f32
  } epilogue(%acc: f32, %max: f32, %sum: f32) {
    kernel.store %acc, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.resample needs as many outputs as sources and taps, but has 1, 2 and 1
func.func @f(%w: memref<8xf32>, %y: memref<8xf32>) {
  %first = host.constant {value = dense<[-1, 0, 0, 1]> : tensor<4xi32>} -> memref<4xi32>
  // expected-error @+1
  kernel.resample outputs(i: 4) sources(s: 2, t: 2) taps(2 from %first by %w : memref<4xi32>, memref<8xf32>) source {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } epilogue(%acc: f32) {
    kernel.store %acc, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.resample needs 4 first taps of i32 or i64 for i, but has memref<3xi32>
func.func @f(%w: memref<8xf32>, %y: memref<8xf32>) {
  %first = host.constant {value = dense<[0, 0, 1]> : tensor<3xi32>} -> memref<3xi32>
  // expected-error @+1
  kernel.resample outputs(i: 4) sources(s: 2) taps(2 from %first by %w : memref<3xi32>, memref<8xf32>) source {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } epilogue(%acc: f32) {
    kernel.store %acc, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.resample needs 2 rows of 4 f32 weights for i, but has memref<6xf32>
func.func @f(%w: memref<6xf32>, %y: memref<8xf32>) {
  %first = host.constant {value = dense<[-1, 0, 0, 1]> : tensor<4xi32>} -> memref<4xi32>
  // expected-error @+1
  kernel.resample outputs(i: 4) sources(s: 2) taps(2 from %first by %w : memref<4xi32>, memref<6xf32>) source {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } epilogue(%acc: f32) {
    kernel.store %acc, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.resample needs at least one tap for i
func.func @f(%w: memref<8xf32>, %y: memref<8xf32>) {
  %first = host.constant {value = dense<[-1, 0, 0, 1]> : tensor<4xi32>} -> memref<4xi32>
  // expected-error @+1
  kernel.resample outputs(i: 4) sources(s: 2) taps(0 from %first : memref<4xi32>) source {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } epilogue(%acc: f32) {
    kernel.store %acc, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.resample needs first taps that never decrease, but at i = 2 they go from 1 to 0
func.func @f(%w: memref<8xf32>, %y: memref<8xf32>) {
  %first = host.constant {value = dense<[0, 1, 0, 1]> : tensor<4xi32>} -> memref<4xi32>
  // expected-error @+1
  kernel.resample outputs(i: 4) sources(s: 2) taps(2 from %first by %w : memref<4xi32>, memref<8xf32>) source {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } epilogue(%acc: f32) {
    kernel.store %acc, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.resample needs first taps from -1 to 1 for i, but has 0 to 2
func.func @f(%w: memref<8xf32>, %y: memref<8xf32>) {
  %first = host.constant {value = dense<[0, 0, 1, 2]> : tensor<4xi32>} -> memref<4xi32>
  // expected-error @+1
  kernel.resample outputs(i: 4) sources(s: 2) taps(2 from %first by %w : memref<4xi32>, memref<8xf32>) source {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } epilogue(%acc: f32) {
    kernel.store %acc, %y[i] : memref<8xf32>
  }
  return
}

// -----

// CHECK: error: kernel.resample mixes taps in f32 or f64, but its source is f16
func.func @f(%w: memref<8xf32>, %y: memref<8xf16>) {
  %first = host.constant {value = dense<[-1, 0, 0, 1]> : tensor<4xi32>} -> memref<4xi32>
  // expected-error @+1
  kernel.resample outputs(i: 4) sources(s: 2) taps(2 from %first by %w : memref<4xi32>, memref<8xf32>) source {
    %0 = arith.constant 1.0 : f16
    kernel.yield %0 : f16
  } epilogue(%acc: f16) {
    kernel.store %acc, %y[i] : memref<8xf16>
  }
  return
}

// -----

// CHECK: error: kernel.resample gives its epilogue the source's f32, not f64
func.func @f(%w: memref<8xf32>, %y: memref<8xf64>) {
  %first = host.constant {value = dense<[-1, 0, 0, 1]> : tensor<4xi32>} -> memref<4xi32>
  // expected-error @+1
  kernel.resample outputs(i: 4) sources(s: 2) taps(2 from %first by %w : memref<4xi32>, memref<8xf32>) source {
    %0 = arith.constant 1.0 : f32
    kernel.yield %0 : f32
  } epilogue(%acc: f64) {
    kernel.store %acc, %y[i] : memref<8xf64>
  }
  return
}

// -----

// CHECK: error: kernel.load cannot read 'hello world': expected it to end sooner
func.func @f(%x: memref<8xf32>) {
  kernel.map_reduce {columns = [], rows = [8]} body {
    // expected-error @+1
    %0 = kernel.load %x {at = "hello world"} : memref<8xf32> -> f32
    kernel.yield ()
  }
  return
}
