"""Divide a functional ATen graph between mixr and PyTorch.

mixr gets as few segments as the nodes that it lacks allow. PyTorch runs those nodes between the
segments, and makes the views that outputs are, so that they alias what they do in eager.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from mixr.frontend.torch import AtenGraph
from mixr.frontend.torch.nodes import IMPORTERS, key_of
from mixr.frontend.torch.symbols import expression_of, find_dense_order, list_numbers
from mixr.frontend.torch.values import SYMBOLIC, TORCH_TYPES, example_of, list_tensors
from mixr.support.errors import Error

aten = torch.ops.aten
CPU = torch.device("cpu")
TRANSFERS = aten._to_copy.default, aten.copy.default, aten.copy_.default
SUPPORTED_TYPES = set(TORCH_TYPES.values())


@dataclass(frozen=True)
class Segment:
    """A segment becomes one program. It is called with its graph's inputs, and its symbols' values."""

    graph: AtenGraph
    device: torch.device
    stage: int


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def find_base(node: fx.Node) -> fx.Node:
    """Return the node whose memory a view is of, and any other node itself."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def is_updated(node: fx.Node) -> bool:
    """Tell whether a node is an input that the graph writes to, in any of its segments."""
    return any(x.target is aten.copy_.default and x.args[0] is node for x in node.users)


def _is_number(node: fx.Node) -> bool:
    """Tell whether a node computes with sizes, and not with the elements of tensors."""
    is_known = not node.meta.get("unbacked_bindings") and node.op == "call_function"
    is_plain = isinstance(example_of(node), (*SYMBOLIC, int, float))
    return is_known and is_plain and node.target is not aten._local_scalar_dense.default


def _list_devices(nodes: Iterable[fx.Node]) -> set[torch.device]:
    return {x.device for node in nodes for x in list_tensors(node)}


def needs_no_kernel(node: fx.Node) -> bool:
    """Tell whether PyTorch computes nothing for a node: a view, a check, or a copy between devices."""
    if node.target in TRANSFERS:
        return len(_list_devices([node, *node.all_input_nodes])) > 1
    is_check = example_of(node) is None and "assert" in str(node.target)
    is_item = node.target in (operator.getitem, aten._local_scalar_dense.default)
    return is_check or is_item or is_view(node) or "sym_constrain" in str(node.target)


def find_obstacle(node: fx.Node) -> str | None:
    """Return why mixr cannot take a node, as far as its operator and its types tell."""
    if key_of(node.target) not in IMPORTERS and node.target is not operator.getitem:
        return "mixr lacks this operator"
    for x in (x for each in (node, *node.all_input_nodes) for x in list_tensors(each)):
        if x.is_neg():
            return "mixr takes no view that negates its elements"
        if x.layout != torch.strided or x.device.type not in ("cpu", "cuda"):
            return f"mixr takes plain tensors on the CPU or a GPU, not {x.layout} on {x.device}"
        if x.dtype not in SUPPORTED_TYPES:
            return f"the type {x.dtype} is not supported"
    numbers = list_numbers([*map(example_of, node.all_input_nodes)])
    if not all(x.is_integer for n in numbers for x in n.node.expr.free_symbols):
        return "it takes a float that is read from a tensor"
    if node.target in TRANSFERS and needs_no_kernel(node):
        return "it copies between devices"
    return None


class Partition:
    """Each node has a stage. Segments run at the even ones, and PyTorch's nodes at the odd ones.

    A shared node, such as a view or a size, has no place of its own. Each of its users repeats it.
    """

    def __init__(self, module: fx.GraphModule, refused: Collection[fx.Node]):
        self.module, self.nodes = module, list(module.graph.nodes)
        self._stages, self._devices = dict[fx.Node, int](), dict[fx.Node, torch.device]()
        self._shared, self.eager = set[fx.Node](), list[fx.Node]()
        self._readers = defaultdict[fx.Node, list[fx.Node]](list)
        self._has_gpu = any(device != CPU for device in _list_devices(self.nodes))
        outputs = self.nodes[-1].all_input_nodes
        bases = Counter(map(find_base, outputs))
        self._sole_views = {x for x in outputs if bases[find_base(x)] == 1}
        for node in self.nodes[:-1]:
            self._place(node, node in refused)
        self.segments = self._make_segments()

    @property
    def is_all_compiled(self) -> bool:
        """This says whether PyTorch runs no operator, not even a view."""
        return not self.eager and self._shared.isdisjoint(self.nodes[-1].all_input_nodes)

    def _place(self, node: fx.Node, is_refused: bool) -> None:
        operands = node.all_input_nodes
        stage = self._stages[node] = max(map(self._stages.__getitem__, operands), default=0)
        if node.op == "placeholder":
            return
        is_part_of_eager = node.target is operator.getitem and not (
            operands[0] in self._devices or operands[0] in self._shared
        )
        if node.op == "get_attr" or _is_number(node):
            self._shared.add(node)
            return
        # Whatever reads the old value comes before an update.
        readers = self._readers[find_base(operands[0])] if node.target is aten.copy_.default else []
        stage = max([stage, *map(self._stages.__getitem__, readers)])
        if is_refused or is_part_of_eager:
            # PyTorch's nodes keep their order, since they may draw random numbers.
            self._stages[node] = max([stage | 1, *(self._stages[x] for x in self.eager[-1:])])
            self.eager.append(node)
        elif self._is_shared(node):
            self._shared.add(node)
        else:
            device = self._devices[node] = next(list_tensors(node)).device
            earlier = *self._find_sources([node]), *readers
            foreign = (x for x in earlier if self._devices.get(x, device) != device)
            self._stages[node] = max([stage + stage % 2, *(self._stages[x] + 2 for x in foreign)])
        for operand in operands if not is_view(node) else ():
            self._readers[find_base(operand)].append(node)

    def _is_shared(self, node: fx.Node) -> bool:
        if is_view(node):
            is_output = node in self._sole_views and find_base(node) in self._devices
            return not is_output or find_dense_order(example_of(node)) is None
        if not self._has_gpu or _list_devices([node]) != {CPU}:
            return False
        if any(is_updated(find_base(x)) for x in node.all_input_nodes):
            return False  # A user that comes after the update would compute it from the new value.
        # A kernel on the GPU computes the scalars that PyTorch keeps on the host.
        return all(
            x.dim() == 0 for each in (node, *node.all_input_nodes) for x in list_tensors(each)
        )

    def _find_sources(
        self, nodes: Iterable[fx.Node], seen: set[fx.Node] | None = None
    ) -> list[fx.Node]:
        """Return the tensors that some nodes read, behind any shared nodes. Those are added to `seen`."""
        seen, sources = set() if seen is None else seen, dict[fx.Node, None]()
        pending = [x for node in nodes for x in node.all_input_nodes]
        for node in pending:
            if node not in self._shared:
                sources |= {node: None} if any(True for _ in list_tensors(node)) else {}
            elif node not in seen and not _is_number(node):
                seen.add(node)
                pending += node.all_input_nodes
        return list(sources)

    def _make_segments(self) -> list[Segment]:
        groups = defaultdict[tuple[int, torch.device], list[fx.Node]](list)
        for node, device in self._devices.items():
            groups[self._stages[node], device].append(node)
        places = {node: place for place, members in groups.items() for node in members}
        needed = self._find_eager_needs()
        for place, members in groups.items():
            needed.update(x for x in self._find_sources(members) if places.get(x) != place)
        order, segments = {node: i for i, node in enumerate(self.nodes)}, list[Segment]()
        for (stage, device), members in sorted(groups.items(), key=lambda group: group[0][0]):
            used = set(members)
            sources = [x for x in self._find_sources(members, used) if x not in used]
            inputs = {x.name: x for x in sorted(sources, key=order.__getitem__)}
            updates = {
                x.name: x.all_input_nodes[0].name for x in members if x.target is aten.copy_.default
            }
            outputs = {x.name: x for x in members if x in needed or x.name in updates}
            nodes = sorted(used, key=order.__getitem__)
            if outputs:
                graph = AtenGraph("forward", inputs, nodes, outputs, overwrites=updates)
                segments.append(Segment(graph, device, stage))
        return segments

    def _find_eager_needs(self) -> set[fx.Node]:
        """Return the nodes that PyTorch reads: for its own nodes, and for the graph's outputs."""
        needed = set[fx.Node]()
        pending = [x for node in (*self.eager, self.nodes[-1]) for x in node.all_input_nodes]
        for node in pending:
            if node not in needed:
                needed.add(node)
                pending += node.all_input_nodes if node in self._shared else ()
        return needed

    def build_caller(self, runners: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
        """Return the function that runs the whole graph, given one that runs each segment."""
        if len(runners) == 1 and (direct := self._call_directly(runners[0])):
            return direct
        graph, values = fx.Graph(), dict[fx.Node, fx.Node]()

        def fetch(node: fx.Node) -> fx.Node:
            pending = [node]
            while pending:
                if (last := pending.pop()) in values:
                    continue
                if missing := [x for x in last.all_input_nodes if x not in values]:
                    pending += last, *missing
                else:
                    values[last] = graph.node_copy(last, values.__getitem__)
            return values[node]

        for node in self.module.graph.find_nodes(op="placeholder"):
            fetch(node)
        eager = iter(self.eager)
        waiting = next(eager, None)
        for segment, run in zip(self.segments, runners):
            while waiting and self._stages[waiting] < segment.stage:
                fetch(waiting)
                waiting = next(eager, None)
            tensors = list(map(fetch, segment.graph.inputs.values()))
            numbers = tuple(_find_symbol(x, segment, values) for x in segment.graph.traced_symbols)
            results = graph.call_function(run, (tensors, numbers))
            for i, node in enumerate(segment.graph.outputs.values()):
                values[node] = graph.call_function(operator.getitem, (results, i))
        for node in (*self.eager, self.nodes[-1]):
            fetch(node)
        return fx.GraphModule(self.module, graph).forward

    def _call_directly(self, run: Callable[..., Any]) -> Callable[..., Any] | None:
        """Return a quicker caller, if one segment takes only the graph's inputs and makes all its outputs."""
        graph, (results,) = self.segments[0].graph, self.nodes[-1].args
        given = self.module.graph.find_nodes(op="placeholder")
        places: dict[Any, int] = {node: i for i, node in enumerate(given)}
        for i, example in enumerate(map(example_of, given)):
            if isinstance(example, torch.SymInt):
                places.setdefault(expression_of(example), i)
        made: dict[Any, int] = {node: i for i, node in enumerate(graph.outputs.values())}
        wanted = [*graph.inputs.values()], graph.traced_symbols
        if self.eager or not isinstance(results, list | tuple):
            return None
        if any(x not in places for each in wanted for x in each) or any(
            not isinstance(x, fx.Node) or x not in made for x in results
        ):
            return None
        tensors, numbers = (make_picker([places[x] for x in each]) for each in wanted)
        pick = make_picker([made[x] for x in results])
        return lambda *inputs: pick(run([*tensors(inputs)], numbers(inputs)))


def make_picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """Return the quickest function that takes some items of a sequence, as a sequence."""
    first = positions[0] if positions else 0
    if list(positions) == [*range(first, first + len(positions))]:
        return operator.itemgetter(slice(first, first + len(positions)))
    return operator.itemgetter(*positions)


def _find_symbol(
    symbol: sympy.Symbol, segment: Segment, values: Mapping[fx.Node, fx.Node]
) -> fx.Node:
    """Return a node of the caller that has a symbol's value: a number, a length or a stride."""
    for node, own in values.items():
        if isinstance(example := example_of(node), SYMBOLIC):
            if expression_of(example) == symbol:
                return own
            if expression_of(example) == sympy.Eq(symbol, 1):  # It is a flag from `.item()`.
                return own.graph.call_function(int, (own,))
    for node, own in values.items():
        if isinstance(example := example_of(node), torch.Tensor):
            for method, numbers in ("size", example.shape), ("stride", example.stride()):
                for axis, number in enumerate(numbers):
                    if expression_of(number) == symbol:
                        return own.graph.call_method(method, (own, axis))
    raise Error(f"no input of the graph tells the size {symbol}")
