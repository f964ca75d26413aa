"""Finds experts in an exported graph: products with one matrix of a stack, and the routers that choose it."""

import numpy as np
import onnx_ir as ir

_PRODUCTS = ("MatMul", "Gemm", "Conv", "Loop")


def expert_products(stack: ir.Value) -> list[ir.Node]:
    """The products with a matrix that is looked up in these weights, if nothing else reads them."""
    products = []
    for lookup, place in stack.uses():
        expert = lookup.inputs[-1]
        is_single = expert is not None and expert.shape is not None and expert.shape.rank() == 0
        if (lookup.op_type, place, lookup.attributes.get_int("axis", 0)) != ("Gather", 0, 0) or not is_single:
            return []
        uses = list(lookup.outputs[0].uses())
        if lookup.outputs[0].is_graph_output() or any((node.op_type, at) != ("MatMul", 1) for node, at in uses):
            return []
        products += [node for node, _ in uses]
    return products


def rows_and_experts(product: ir.Node) -> tuple[ir.Value, ir.Value]:
    """The rows and the id of each. For a product in a loop over the experts, they are those of every turn."""
    rows = _input(product.outputs[0], 0)
    if (producer := rows.producer()) is None or producer.op_type != "Compress":
        return rows, _input(_input(product.outputs[0], 1), 1)
    return _input(rows, 0), _input(_input(rows, 1), 0)


def results_in_order(product: ir.Node, graph: ir.Graph) -> ir.Node | None:
    """For a product in a loop over the experts, the node after the loop that gives each row its result."""
    if rows_and_experts(product)[0] is product.inputs[0]:
        return None
    loops = (node for node in graph.all_nodes() if node.op_type == "Loop")
    (joined,) = next(loop for loop in loops if loop.attributes["body"].as_graph() is product.graph).successors()
    (ordered,) = joined.successors()
    return ordered


def _input(value: ir.Value, place: int) -> ir.Value:
    found = producer.inputs[place] if (producer := value.producer()) else None
    assert found is not None
    return found


def routers(products: list[ir.Node]) -> set[ir.Node]:
    """The nearest products on the way back from the choice of each expert. Rounding those would change the choice."""
    waiting, seen = [rows_and_experts(product)[1].producer() for product in products], set[ir.Node]()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen and node.op_type != "Shape":
            seen.add(node)
            waiting += [] if node.op_type in _PRODUCTS else node.predecessors()
    return {node for node in seen if node.op_type == "MatMul"} - set(products)


def expose_with_experts(product: ir.Node, graph: ir.Graph, name: str) -> str | None:
    """Makes the product's rows an output of the main graph, with each one's expert as a last column."""
    rows, experts = rows_and_experts(product)
    if rows.graph is not graph:
        return None
    tape = ir.tape.Tape()
    column = tape.op("Reshape", [experts, tape.op("Constant", [], {"value": ir.tensor(np.array([-1, 1], np.int64))})])
    both = tape.op("Concat", [rows, tape.op("Cast", [column], {"to": ir.DataType.FLOAT})], {"axis": 1})
    for place, node in enumerate(tape.nodes):
        node.name = node.outputs[0].name = f"{name}.{place}"
    both.dtype = ir.DataType.FLOAT
    graph.extend(tape.nodes)
    graph.outputs.append(both)
    return both.name
