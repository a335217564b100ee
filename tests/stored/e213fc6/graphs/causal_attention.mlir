builtin.module {
  func.func @rock_attention(%0: !migraphx.shaped<2x40x16xf16, 640x16x1>, %1: !migraphx.shaped<2x16x72xf16, 1152x72x1>, %2: !migraphx.shaped<2x72x16xf16, 1152x16x1>, %3: !migraphx.shaped<2x40x72xf16, 2880x72x1>) -> (!migraphx.shaped<2x40xf16, 40x1>, !migraphx.shaped<2x40x16xf16, 640x16x1>) attributes {kernel} {
    %4 = migraphx.reshape %1 {dims = [-1, 1, 16, 72]} : <2x16x72xf16, 1152x72x1> -> <2x1x16x72xf16, 1152x1152x72x1>
    %5 = migraphx.multibroadcast %4 {out_lens = [2, 1, 16, 72]} : <2x1x16x72xf16, 1152x1152x72x1> -> <2x1x16x72xf16, 1152x0x72x1>
    %6 = migraphx.reshape %5 {dims = [2, 16, 72]} : <2x1x16x72xf16, 1152x0x72x1> -> <2x16x72xf16, 1152x72x1>
    %7 = migraphx.reshape %2 {dims = [-1, 1, 72, 16]} : <2x72x16xf16, 1152x16x1> -> <2x1x72x16xf16, 1152x1152x16x1>
    %8 = migraphx.multibroadcast %7 {out_lens = [2, 1, 72, 16]} : <2x1x72x16xf16, 1152x1152x16x1> -> <2x1x72x16xf16, 1152x0x16x1>
    %9 = migraphx.reshape %8 {dims = [2, 72, 16]} : <2x1x72x16xf16, 1152x0x16x1> -> <2x72x16xf16, 1152x16x1>
    %10 = migraphx.dot %0, %6 : <2x40x16xf16, 640x16x1>, <2x16x72xf16, 1152x72x1> -> <2x40x72xf16, 2880x72x1>
    %11 = migraphx.add %10, %3 : <2x40x72xf16, 2880x72x1>, <2x40x72xf16, 2880x72x1> -> <2x40x72xf16, 2880x72x1>
    %12 = migraphx.literal(dense<[[0], [1], [2], [3], [4], [5], [6], [7], [8], [9], [10], [11], [12], [13], [14], [15], [16], [17], [18], [19], [20], [21], [22], [23], [24], [25], [26], [27], [28], [29], [30], [31], [32], [33], [34], [35], [36], [37], [38], [39]]> : tensor<40x1xi32>) : <40x1xi32, 1x1>
    %13 = migraphx.literal(dense<[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 42, 43, 44, 45, 46, 47, 48, 49, 50, 51, 52, 53, 54, 55, 56, 57, 58, 59, 60, 61, 62, 63, 64, 65, 66, 67, 68, 69, 70, 71]> : tensor<72xi32>) : <72xi32, 1>
    %14 = migraphx.reshape %13 {dims = [1, 1, 72]} : <72xi32, 1> -> <1x1x72xi32, 72x72x1>
    %15 = migraphx.multibroadcast %14 {out_lens = [2, 40, 72]} : <1x1x72xi32, 72x72x1> -> <2x40x72xi32, 0x0x1>
    %16 = migraphx.reshape %12 {dims = [1, 40, 1]} : <40x1xi32, 1x1> -> <1x40x1xi32, 40x1x1>
    %17 = migraphx.multibroadcast %16 {out_lens = [2, 40, 72]} : <1x40x1xi32, 40x1x1> -> <2x40x72xi32, 0x1x0>
    %18 = migraphx.greater %15, %17 : <2x40x72xi32, 0x0x1>, <2x40x72xi32, 0x1x0> -> <2x40x72xi32, 2880x72x1>
    %19 = migraphx.literal(dense<0xfc00> : tensor<1xf16>) : <1xf16, 1>
    %20 = migraphx.multibroadcast %19 {out_lens = [2, 40, 72]} : <1xf16, 1> -> <2x40x72xf16, 0x0x0>
    %21 = migraphx.convert %18 : <2x40x72xi32, 2880x72x1> to <2x40x72xi8, 2880x72x1>
    %22 = migraphx.where %21, %20, %11 : <2x40x72xi8, 2880x72x1>, <2x40x72xf16, 0x0x0>, <2x40x72xf16, 2880x72x1> -> <2x40x72xf16, 2880x72x1>
    %23 = migraphx.reduce_max %22 {axes = [2]} : <2x40x72xf16, 2880x72x1> -> <2x40x1xf16, 40x1x1>
    %24 = migraphx.sub %22, %23 : <2x40x72xf16, 2880x72x1>, <2x40x1xf16, 40x1x1> -> <2x40x72xf16, 2880x72x1>
    %25 = migraphx.exp %24 : <2x40x72xf16, 2880x72x1> -> <2x40x72xf16, 2880x72x1>
    %26 = migraphx.reduce_sum %25 {axes = [2]} : <2x40x72xf16, 2880x72x1> -> <2x40x1xf16, 40x1x1>
    %27 = migraphx.div %25, %26 : <2x40x72xf16, 2880x72x1>, <2x40x1xf16, 40x1x1> -> <2x40x72xf16, 2880x72x1>
    %28 = migraphx.dot %27, %9 : <2x40x72xf16, 2880x72x1>, <2x72x16xf16, 1152x16x1> -> <2x40x16xf16, 640x16x1>
    %29 = migraphx.log %26 : <2x40x1xf16, 40x1x1> -> <2x40x1xf16, 40x1x1>
    %30 = migraphx.add %29, %23 : <2x40x1xf16, 40x1x1>, <2x40x1xf16, 40x1x1> -> <2x40x1xf16, 40x1x1>
    %31 = migraphx.reshape %30 {dims = [-1, 40]} : <2x40x1xf16, 40x1x1> -> <2x40xf16, 40x1>
    func.return %31, %28 : !migraphx.shaped<2x40xf16, 40x1>, !migraphx.shaped<2x40x16xf16, 640x16x1>
  }
}
