"""Models of one ai.onnx.ml node, and attributes for them."""

import numpy as np
from onnx import helper
from support.models import floats

X = floats(40, 4)
LABELS = {2: [5, 7], 3: ["x", "y", "z"]}


def one_node(op, x, outputs=1, domain="ai.onnx.ml", opset=3, type=None, **attributes):
    names = [f"y{n}" for n in range(outputs)]
    type = type or helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), [None, *x.shape[1:]])
    node = helper.make_node(op, ["x"], names, domain=domain, **attributes)
    graph = helper.make_graph(
        [node], op, [helper.make_value_info("x", type)], map(helper.make_empty_tensor_value_info, names)
    )
    opsets = {"": 20, domain: opset}
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid(*pair) for pair in opsets.items()], ir_version=10
    )


def labels(count, integers="ints"):
    return {f"classlabels_{'strings' if count > 2 else integers}": LABELS[count]}


def trees(prefix, targets, signed=True, count=5):
    """Random trees of uneven depth, with every kind of branch and ids that have gaps."""
    random, nodes, votes = np.random.default_rng(0), [], []
    for tree in range(count):
        waiting = [1]
        for node in waiting:
            is_leaf = node > 15 or (node > 1 and random.random() < 0.3)
            mode = "LEAF" if is_leaf else "BRANCH_" + random.choice(["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"])
            children = [0, 0] if is_leaf else [2 * node, 2 * node + 1]
            waiting += filter(None, children)
            nodes.append((tree, node, int(random.integers(4)), mode, random.integers(-2, 3) / 2, *children, node % 2))
            chosen = [target for target in targets if is_leaf and (len(targets) == 1 or random.random() < 0.7)]
            votes += [(tree, node, target, random.uniform(-1 if signed else 0, 1) / count) for target in chosen]
    names = [
        "treeids",
        "nodeids",
        "featureids",
        "modes",
        "values",
        "truenodeids",
        "falsenodeids",
        "missing_value_tracks_true",
    ]
    keys = [f"nodes_{name}" for name in names] + [f"{prefix}_{n}" for n in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(keys, [*zip(*nodes, strict=True), *zip(*votes, strict=True)], strict=True))


TIES = np.where(floats(40, 4, seed=2) > 1, np.nan, np.round(X * 2) / 2)
