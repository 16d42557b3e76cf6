"""Minimization of a submodular energy of binary variables by a minimum s-t cut, with SciPy's maximum flow."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

_CAPACITY_SCALE = 256
"""SciPy requires int32 capacities, so costs are multiplied by this factor and rounded."""
_MAX_CAPACITY = 2**30


class BinaryEnergy:
    """E(y) = -Σ_i gains[i] y_i + Σ_(i, j) cost_ij y_i (1 - y_j), over binary variables y and directed edges (i, j).

    Attributes:
        gains: float64 (variables,), how much the energy falls if a variable is 1. Callers may add to it in place.
    """

    def __init__(self, gains: np.ndarray) -> None:
        self.gains = gains.astype(float)
        self._edges: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def add_variables(self, gains: np.ndarray) -> np.ndarray:
        """Append one variable for each of the float `gains` (n,), and return the variables' indices, int64 (n,)."""
        first_index = len(self.gains)
        self.gains = np.concatenate([self.gains, gains])
        return np.arange(first_index, len(self.gains))

    def add_edges(self, tails: np.ndarray, heads: np.ndarray, costs: np.ndarray) -> None:
        """Add ``costs[e]`` to the energy if variable ``tails[e]`` is 1 and variable ``heads[e]`` is 0.

        All three arrays have the shape (edges,). Costs must not be negative.
        """
        self._edges.append((tails, heads, costs))

    def find_minimizer(self) -> np.ndarray:
        """Return the y, bool (variables,), with the lowest energy after rounding. Ties go to the fewest ones."""
        variable_count = len(self.gains)
        variables = np.arange(variable_count)
        source = variable_count
        sink = variable_count + 1
        node_count = variable_count + 2

        # The source's side of the cut has y = 1. A positive gain is an edge from the source; any other, to the sink.
        has_positive_gain = self.gains > 0
        terminal_edges = (
            np.where(has_positive_gain, source, variables),
            np.where(has_positive_gain, variables, sink),
            np.abs(self.gains),
        )
        tails, heads, costs = map(np.concatenate, zip(terminal_edges, *self._edges, strict=True))
        capacities = np.minimum(np.rint(costs * _CAPACITY_SCALE), _MAX_CAPACITY).astype(np.int32)
        graph = csr_array((capacities, (tails.astype(np.int32), heads.astype(np.int32))), (node_count, node_count))

        # The nodes that the source reaches in the residual graph form the smallest source side of any minimum cut.
        residual_graph = graph - maximum_flow(graph, source, sink).flow
        residual_graph.eliminate_zeros()
        is_source_side = np.zeros(node_count, bool)
        is_source_side[breadth_first_order(residual_graph, source, return_predecessors=False)] = True
        return is_source_side[:variable_count]
