"""The simulated device runs a GPU plan by interpreting its `simt` functions."""

from collections.abc import Sequence

import numpy as np
from xdsl.dialects.func import FuncOp

from mixr.backends import simulator
from mixr.dialects.syntax import location_of
from mixr.runtime.arrays import Array
from mixr.runtime.binding import Binder, Binding
from mixr.runtime.bound_plan import build_bound_plan
from mixr.runtime.device import POISON, Device
from mixr.runtime.plan import BufferSlice, TensorMapArgument
from mixr.support.errors import Error


class SimulatedDevice(Device):
    """This device keeps every buffer in host memory, and simulates the launches in order."""

    name = "the simulator"

    def __init__(self, binder: Binder, kernels: Sequence[FuncOp]):
        self._all_kernels = kernels
        super().__init__(binder)

    def _adopt(self, binding: Binding) -> None:
        self.plan, numbers = build_bound_plan(self.binder, binding)
        self.binding, self.kernels = binding, [self._all_kernels[number] for number in numbers]

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        self._copy_overwritten(inputs, outputs)
        constants = self.plan.constants
        workspace = [np.full(self.plan.workspace_bytes, POISON, np.uint8)]
        memory = {
            "argument": inputs,
            "result": outputs,
            "constant": constants,
            "workspace": workspace,
            "prepared": [np.full(self.plan.prepared_bytes, POISON, np.uint8)],
        }

        def bind(given: BufferSlice | TensorMapArgument) -> Array | simulator.BoundTensorMap:
            buffer = given.buffer if isinstance(given, TensorMapArgument) else given
            data = memory[buffer.space][buffer.number].view(np.uint8)
            elements = data[buffer.offset : buffer.end].view(buffer.dtype.numpy)
            if isinstance(given, BufferSlice):
                return elements
            return simulator.BoundTensorMap(*given.layout, elements=elements)

        steps = list(zip(self.plan.launches + self.plan.init_launches, self.kernels))
        first_init = len(self.plan.launches)
        for launch, kernel in steps[first_init:] + steps[:first_init]:
            try:
                arguments = [bind(argument) for argument in launch.arguments]
            except simulator.Fault as fault:
                raise Error(f"the launch of {launch.kernel} {fault}", location_of(kernel)) from None
            simulator.simulate(kernel, launch.blocks, arguments, launch.sizes)
