builtin.module {
  func.func @reductions(%0: !migraphx.shaped<6x20xf32, 20x1>, %1: !migraphx.shaped<6x20xi32, 20x1>) -> (!migraphx.shaped<6x1xf32, 1x1>, !migraphx.shaped<6x1xf32, 1x1>, !migraphx.shaped<6x1xf32, 1x1>, !migraphx.shaped<6x1xf32, 1x1>, !migraphx.shaped<1x20xi32, 20x1>, !migraphx.shaped<1x20xi32, 20x1>, !migraphx.shaped<1x20xi32, 20x1>) {
    %2 = migraphx.reduce_mean %0 {axes = [1]} : <6x20xf32, 20x1> -> <6x1xf32, 1x1>
    %3 = migraphx.reduce_min %0 {axes = [1]} : <6x20xf32, 20x1> -> <6x1xf32, 1x1>
    %4 = migraphx.reduce_max %0 {axes = [1]} : <6x20xf32, 20x1> -> <6x1xf32, 1x1>
    %5 = migraphx.reduce_prod %0 {axes = [1]} : <6x20xf32, 20x1> -> <6x1xf32, 1x1>
    %6 = migraphx.reduce_sum %1 {axes = [0]} : <6x20xi32, 20x1> -> <1x20xi32, 20x1>
    %7 = migraphx.reduce_min %1 {axes = [0]} : <6x20xi32, 20x1> -> <1x20xi32, 20x1>
    %8 = migraphx.reduce_max %1 {axes = [0]} : <6x20xi32, 20x1> -> <1x20xi32, 20x1>
    func.return %2, %3, %4, %5, %6, %7, %8 : !migraphx.shaped<6x1xf32, 1x1>, !migraphx.shaped<6x1xf32, 1x1>, !migraphx.shaped<6x1xf32, 1x1>, !migraphx.shaped<6x1xf32, 1x1>, !migraphx.shaped<1x20xi32, 20x1>, !migraphx.shaped<1x20xi32, 20x1>, !migraphx.shaped<1x20xi32, 20x1>
  }
}
