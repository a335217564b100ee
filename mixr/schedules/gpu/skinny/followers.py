"""Turn the elementwise kernels and scatters that follow a product into stores over its axes."""

from collections.abc import Sequence
from dataclasses import replace

from mixr.algebra import scalar
from mixr.algebra.guards import guard_loads
from mixr.algebra.in_place import updates_in_place
from mixr.algebra.index import (
    ZERO,
    Predicate,
    RangeCheck,
    Var,
    delinearize_onto,
    flatten,
    num_points,
    simplify_predicate,
)
from mixr.algebra.kernel_spec import (
    KernelSpec,
    MapReduce,
    Scatter,
    order_by_stride,
)
from mixr.algebra.read_backs import place_follower
from mixr.algebra.scalar import Apply, InRange, Scalar
from mixr.schedules.gpu.skinny.problem import Misfit, Output, Product, require_fit


def list_followers(spec: KernelSpec) -> list[tuple[MapReduce, tuple[Var, Scalar] | None]]:
    """Return a kernel as elementwise ones. Each store of a scatter is one, with its target's position."""
    require_fit(not scalar.find_reductions(spec.roots))
    if isinstance(spec, MapReduce):
        return [(MapReduce(spec.stores, spec.axes, ()), None)]
    assert isinstance(spec, Scatter)
    has_one_update = num_points(spec.updates) == 1 and len(spec.targets) == 1
    require_fit(has_one_update and updates_in_place(spec) and not spec.combiner)
    found: list[tuple[MapReduce, tuple[Var, Scalar] | None]] = []
    for store in spec.stores:
        fixed = dict.fromkeys(spec.updates, ZERO)
        for check in store.predicate:  # Twin scatters have an axis that chooses between them.
            axis = (check.index - check.index.constant).atom
            if not isinstance(axis, Var) or check.limit != 1:
                raise Misfit
            fixed[axis] = ZERO - check.index.constant
        update = _fold_choice(scalar.substitute(spec.update, fixed))
        own = store.substitute(fixed, {spec.acc: update})
        axes = tuple(axis for axis in spec.batch + spec.columns if axis not in fixed)
        target = Var("target", spec.targets[0].extent)
        own = own.substitute({spec.targets[0]: target.expr})
        found.append((MapReduce((own,), axes, ()).split_divided_axes(), (target, spec.position)))
        require_fit(not spec.position.vars - set(found[-1][0].axes))
    return found


def _fold_choice(value: Scalar) -> Scalar:
    """Return the branch of a select whose condition is known, as that between twin scatters then is."""
    match value:
        case Apply(op="arith.select", operands=[InRange(predicate=checks), chosen, otherwise]):
            if any(check.never for check in checks):
                return otherwise
            return value if checks else chosen
        case _:
            return value


def inline_earlier(follower: MapReduce, earlier: Sequence[MapReduce]) -> MapReduce:
    """Return a kernel that computes what it would load from the earlier ones, so it reads only products."""
    dense = {
        store.buffer: (store.value, axes)
        for each in earlier
        for store in each.stores
        if store.offset == flatten(axes := order_by_stride(each.axes, store.offset))
        and not store.predicate
    }
    nodes: dict[Scalar, Scalar] = {}
    for load in scalar.find_loads(follower.roots):
        if load.buffer in dense and not load.predicate:
            value, axes = dense[load.buffer]
            require_fit(RangeCheck(load.offset, num_points(axes)).always)
            nodes[load] = scalar.substitute(value, delinearize_onto(load.offset, axes))
    stores = tuple(store.substitute({}, nodes) for store in follower.stores)
    return replace(follower, stores=stores)


def add_follower(
    follower: MapReduce, place: tuple[Var, Scalar] | None, products: list[Product], row: Var
) -> None:
    """Give a kernel's stores to the last product whose result it reads."""
    read = {load.buffer for load in scalar.find_loads(follower.roots)}
    for product in reversed(products):
        for source in (x.store for x in product.outputs if x.store.buffer in read):
            if found := place_follower(follower, source, (row,), (product.column,)):
                values, where = found
                target, position = place or (None, None)
                position = position and _guard(scalar.substitute(position, values), where)
                for store in (store.substitute(values) for store in follower.stores):
                    predicate = simplify_predicate([*store.predicate, *where])
                    store = replace(store, value=_guard(store.value, where), predicate=predicate)
                    product.outputs.append(Output(store, product.column, target, position))
                return
    raise Misfit


def _guard(value: Scalar, where: Predicate) -> Scalar:
    """Return a value that loads nothing at the columns where its kernel has no point."""
    return guard_loads(value, (x for x in scalar.find_loads([value]) if x.vars), where)
