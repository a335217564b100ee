"""A schedule may take several launches, which pass their results on through a workspace."""

from dataclasses import dataclass, field, replace

from xdsl.ir import Operation, SSAValue

from mixr.dialects import host
from mixr.dialects.syntax import buffer_type
from mixr.dtypes import DType
from mixr.schedules.common.scheduled import ScheduledKernel


@dataclass
class Launches:
    """This class collects the launches of one schedule, in order, and their workspace."""

    _kernels: list[ScheduledKernel] = field(default_factory=list)
    _host_ops: list[Operation] = field(default_factory=list)

    def allocate(self, dtype: DType, count: int) -> SSAValue:
        """Return a buffer of workspace. A kernel takes it as a parameter by `Builder.argument`."""
        op = host.AllocOp(buffer_type(dtype, count), internal=True)
        op.result.name_hint = "workspace"
        self._host_ops.append(op)
        return op.result

    def add(self, kernel: ScheduledKernel) -> None:
        self._kernels.append(kernel)

    def finish_with_first_as_main(self) -> ScheduledKernel:
        main, *later = self._kernels
        return replace(main, host_ops=[*self._host_ops, *main.host_ops], later_kernels=later)

    def finish_with_last_as_main(self) -> ScheduledKernel:
        *earlier, main = self._kernels
        return replace(main, host_ops=[*self._host_ops, *main.host_ops], earlier_kernels=earlier)
