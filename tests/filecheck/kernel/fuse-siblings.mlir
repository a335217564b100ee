// RUN: mixr-opt %s --fuse-siblings | filecheck %s

// The second kernel has as many rows, in two axes. Its buffer moves up with it.
func.func @two_reductions_share_their_read(%in: memref<48xf32>, %sums: memref<6xf32>) {
  kernel.map_reduce rows(i: 6) reduced(r: 8) {
    %x = kernel.load %in[8*i + r] : memref<48xf32>
    %y = kernel.reduce addf %x over(r) : f32
    kernel.store %y, %sums[i] : memref<6xf32>
  }
  %maxima = host.alloc -> memref<6xf32>
  kernel.map_reduce rows(p: 2, q: 3) reduced(r: 8) {
    %x = kernel.load %in[24*p + 8*q + r] : memref<48xf32>
    %y = kernel.reduce maximumf %x over(r) : f32
    kernel.store %y, %maxima[3*p + q] : memref<6xf32>
  }
  return
}

// CHECK-LABEL: @two_reductions_share_their_read(
// CHECK:       kernel.map_reduce rows(i: 6) reduced(r: 8) {
// CHECK-NEXT:    %in_1 = kernel.load %in[8*i + r] : memref<48xf32>
// CHECK-NEXT:    %row_sum = kernel.reduce addf %in_1 over(r) : f32
// CHECK-NEXT:    %row_max = kernel.reduce maximumf %in_1 over(r) : f32
// CHECK-NEXT:    kernel.store %row_sum, %sums[i] : memref<6xf32>
// CHECK-NEXT:    kernel.store %row_max, %maxima[i] : memref<6xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  func.return

func.func @a_reader_waits_for_the_writer(%a: memref<6xf32>, %b: memref<6xf32>, %c: memref<6xf32>) {
  kernel.map_reduce rows(i: 6) {
    %x = kernel.load %a[i] : memref<6xf32>
    %y = math.exp %x : f32
    kernel.store %y, %b[i] : memref<6xf32>
  }
  kernel.map_reduce rows(i: 6) {
    %x = kernel.load %a[i] : memref<6xf32>
    %y = kernel.load %b[5 - i] : memref<6xf32>
    %z = arith.addf %x, %y : f32
    kernel.store %z, %c[i] : memref<6xf32>
  }
  return
}

// CHECK-LABEL: @a_reader_waits_for_the_writer(
// CHECK:       kernel.map_reduce rows(i: 6) {
// CHECK-NEXT:    %x = kernel.load %a[i] : memref<6xf32>
// CHECK-NEXT:    %y = math.exp %x : f32
// CHECK-NEXT:    kernel.store %y, %b[i] : memref<6xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  kernel.map_reduce rows(i: 6) {
// CHECK-NEXT:    %x_1 = kernel.load %a[i] : memref<6xf32>
// CHECK-NEXT:    %y_1 = kernel.load %b[-i + 5] : memref<6xf32>
// CHECK-NEXT:    %z = arith.addf %x_1, %y_1 : f32
// CHECK-NEXT:    kernel.store %z, %c[i] : memref<6xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  func.return

// The last kernel reads %a as the first does, but the one between must see %c before it changes.
func.func @a_writer_waits_for_the_reader(%a: memref<6xf32>, %b: memref<6xf32>, %c: memref<6xf32>, %d: memref<6xf32>) {
  kernel.map_reduce rows(i: 6) {
    %x = kernel.load %a[i] : memref<6xf32>
    %y = math.exp %x : f32
    kernel.store %y, %b[i] : memref<6xf32>
  }
  kernel.map_reduce rows(i: 6) {
    %x = kernel.load %c[i] : memref<6xf32>
    %y = math.log %x : f32
    kernel.store %y, %d[i] : memref<6xf32>
  }
  kernel.map_reduce rows(i: 6) {
    %x = kernel.load %a[i] : memref<6xf32>
    %y = math.sin %x : f32
    kernel.store %y, %c[i] : memref<6xf32>
  }
  return
}

// CHECK-LABEL: @a_writer_waits_for_the_reader(
// CHECK:       kernel.map_reduce rows(i: 6) {
// CHECK-NEXT:    %x = kernel.load %a[i] : memref<6xf32>
// CHECK-NEXT:    %y = math.exp %x : f32
// CHECK-NEXT:    kernel.store %y, %b[i] : memref<6xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  kernel.map_reduce rows(i: 6) {
// CHECK-NEXT:    %x_1 = kernel.load %c[i] : memref<6xf32>
// CHECK-NEXT:    %y_1 = math.log %x_1 : f32
// CHECK-NEXT:    kernel.store %y_1, %d[i] : memref<6xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  kernel.map_reduce rows(i: 6) {
// CHECK-NEXT:    %x_2 = kernel.load %a[i] : memref<6xf32>
// CHECK-NEXT:    %y_2 = math.sin %x_2 : f32
// CHECK-NEXT:    kernel.store %y_2, %c[i] : memref<6xf32>
// CHECK-NEXT:  }
// CHECK-NEXT:  func.return
