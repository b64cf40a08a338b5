"""The structural pass: follow changed C++ functions through their callers to the operators that Python can call.

The links come from tree-sitter, dispatch stubs, native_functions.yaml, derivatives.yaml and bindings. Calls are matched
by name alone.
"""

from collections.abc import Iterable

from torchrepro.selection.index import Summary
from torchrepro.selection.parsing import OPERATOR

DEFAULT_DEPTH = 3
_DECAY = 0.5
_MAX_DEFINERS = 6  # Calls are matched by name, so a name that many files define leads everywhere.
_MAX_FRONTIER = 3000


def operators_reached(summary: Summary, changed: Iterable[str], depth: int) -> dict[str, float]:
    """Find the operators that reach the changed functions. Weights fall with distance and fan-out.

    `depth` counts C++ callers only.
    """
    weights = dict.fromkeys(changed, 1.0)
    frontier = list(weights)
    for level in range(depth + 2):  # Then a dispatch entry or binding, and a Python function that calls it.
        reached: dict[str, float] = {}
        for name in sorted(frontier, key=lambda name: -weights[name])[:_MAX_FRONTIER]:
            if summary.definers.get(name, 0) > _MAX_DEFINERS:
                continue
            callers = summary.callers.get(name, ())
            for caller in callers:
                is_operator = caller.startswith(OPERATOR)
                if caller not in weights and (is_operator or level < depth):
                    is_binding = is_operator and not name.startswith(OPERATOR)  # That step adds no distance.
                    weight = weights[name] * (1 if is_binding else _DECAY) / len(callers) ** 0.5
                    reached[caller] = max(reached.get(caller, 0.0), weight)
        weights |= reached
        frontier = list(reached)
    return {name.removeprefix(OPERATOR): weight for name, weight in weights.items() if name.startswith(OPERATOR)}


def opinfo_filters(summary: Summary, operators: dict[str, float]) -> dict[str, float]:
    """Make a weighted -k word for each operator's OpInfo, as in test_out_nn_functional_relu_cuda."""
    filters: dict[str, float] = {}
    for operator, weight in operators.items():
        for opinfo in summary.opinfos.get(operator.removesuffix("_").removesuffix("_backward"), ()):
            keyword = f"_{opinfo.replace('.', '_')}_"
            filters[keyword] = max(filters.get(keyword, 0.0), weight)
    return filters
