"""Walks an ensemble of decision trees."""

from modelkiln.kernels.kernel import Kernel, Shape, name_of

# Several rows walk one tree together and with no branches, so that their loads overlap.
_SUM_LEAVES = """
  EACH_TASK(task, (ROWS + GROUP - 1) / GROUP) {
    const long first = task * GROUP, rows = ROWS - first < GROUP ? ROWS - first : GROUP;
    for (long i = 0; i < rows * TARGETS; i++) out[first * TARGETS + i] = 0;
    for (long tree = 0; tree < TREES; tree++) {
      int at[GROUP];
      for (long row = 0; row < GROUP; row++) at[row] = roots[tree];
      for (int tests = 1; tests;) {
        tests = 0;
        #pragma clang loop vectorize(disable)
        for (long row = 0; row < rows; row++) {
          const int *node = nodes + 4L * at[row];
          const float value = x[(first + row) * FEATURES + node[0]], threshold = thresholds[at[row]];
          // 0 for less, 1 for equal, 2 for greater and 3 for NaN.
          const int outcome = !(value < threshold) + !(value <= threshold) + (value != value);
          at[row] = node[2 + (node[1] >> outcome & 1)], tests |= node[1];
        }
      }
      for (long row = 0; row < rows; row++)
        for (long i = 0; i < TARGETS; i++) out[(first + row) * TARGETS + i] += weights[at[row] * TARGETS + i];
    }
  }
"""
_GROUP = 16


def sum_leaves(x: Shape, trees: int, targets: int) -> Kernel:
    """For each row, the sum of the weights of the leaves that it reaches. `lowerings/trees.py` describes the nodes."""
    rows, features = x
    return Kernel(
        name_of("trees", rows, trees, targets),
        _SUM_LEAVES,
        (rows, targets),
        "float32",
        {"x": "float32", "nodes": "int32", "thresholds": "float32", "weights": "float32", "roots": "int32"},
        {"ROWS": rows, "FEATURES": features, "TREES": trees, "TARGETS": targets, "GROUP": min(rows, _GROUP)},
        operations=1000 * rows * trees,
        tasks=-(-rows // _GROUP),
    )
