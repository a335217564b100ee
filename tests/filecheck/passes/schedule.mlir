// RUN: mixr-opt %s --fuse --schedule | filecheck %s --check-prefix=OWN
// RUN: mixr-opt %s --fuse --schedule=target=cpu | filecheck %s --check-prefix=GIVEN

// OWN:        func.func private @f_map_reduce({{.*}}mixr.target = "sm_90a"
// OWN:          simt.thread_id

// A target that is given wins over the function's own. Arguments bind by position.
// GIVEN:      func.func private @f_map_reduce({{.*}}mixr.target = "cpu"
// GIVEN:      %[[Y:.*]] = host.buffer %y
// GIVEN-NEXT: %[[X:.*]] = host.buffer %x
// GIVEN-NEXT: %[[OUT:.*]] = host.alloc
// GIVEN-NEXT: host.launch %[[Y]], %[[X]], %[[OUT]] {blocks = 1, kernel = @f_map_reduce}
// GIVEN-NEXT: host.result %[[OUT]]
func.func @f(%x: !migraphx.shaped<4xf32, 1>, %y: !migraphx.shaped<4xf32, 1>) -> !migraphx.shaped<4xf32, 1> attributes {rock.arch = "sm_90a"} {
  %0 = migraphx.sub %y, %x : <4xf32, 1>, <4xf32, 1> -> <4xf32, 1>
  return %0 : !migraphx.shaped<4xf32, 1>
}
