"""Walking a graph of ops, and compiling it into a function."""

from collections.abc import Callable
from typing import TypeVar

from splitserve.models.ops import Op

T = TypeVar("T")


def run_order(output: Op) -> list[Op]:
    """Each op once, after its inputs. It does not recurse, since a graph is as deep as a model."""
    ordered: dict[Op, None] = {}
    stack = [output]
    while stack:
        if missing := [op for op in stack[-1].inputs.values() if op not in ordered]:
            stack += reversed(missing)
        else:
            ordered[stack.pop()] = None
    return list(ordered)


def load_order(output: Op) -> list[Op]:
    """A table is held twice while it loads, so the head loads before the layers fill memory."""
    return sorted(run_order(output), key=lambda op: any(w.layer is not None for w in op.weights))


def compile_graph(output: Op, compile_op: Callable[[Op], Callable[..., T]]) -> Callable[[], T]:
    """`compile_op` loads an op's weights, and returns a function of its inputs' values."""
    functions = {op: compile_op(op) for op in load_order(output)}
    inputs = {op: list(op.inputs.values()) for op in run_order(output)}
    last_reader = {source: op for op, sources in inputs.items() for source in sources}
    steps = [
        (op, functions[op], sources, {each for each in sources if last_reader[each] is op})
        for op, sources in inputs.items()
    ]

    def run() -> T:
        values: dict[Op, T] = {}
        for op, function, sources, finished in steps:
            values[op] = function(*[values[source] for source in sources])
            for source in finished:
                del values[source]
        return values[output]

    return run
