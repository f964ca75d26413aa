"""The selective-scan language model, exported, against eager PyTorch and against its matrix products alone."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from timing import Row, race, report

import seqx
from seqx.sources import SourceOptions, load_source

THREADS = 2
# vocabulary, width, layers, tokens, the target against eager and that against the products
CASES = [(100, 128, 4, 2048, 8, None), (8192, 512, 8, 512, 2.5, 0.85), (1000, 200, 3, 777, None, None)]


def products_alone(path: Path, length: int):
    """A call that runs the file's MatMul nodes and nothing else, each on an input that is already in cache."""
    model = onnx.load(path)
    weights = {weight.name: weight for weight in model.graph.initializer}
    used = [weights[node.input[1]] for node in model.graph.node if node.op_type == "MatMul"]
    feeds = {f"x{rows}": np.ones((length, rows), np.float32) for rows in {weight.dims[0] for weight in used}}
    nodes = [onnx.helper.make_node("MatMul", [f"x{w.dims[0]}", w.name], [f"y{i}"]) for i, w in enumerate(used)]
    graph = onnx.helper.make_graph(
        nodes,
        "products",
        [onnx.helper.make_tensor_value_info(name, 1, value.shape) for name, value in feeds.items()],
        [onnx.helper.make_tensor_value_info(node.output[0], 1, None) for node in nodes],
        used,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    alone = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8)
    session = onnxruntime.InferenceSession(alone.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default="seqx.models:SelectiveLM", help="takes vocab_size, dim and n_layers")
    source = parser.parse_args().source
    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        for vocabulary, width, layers, length, over_eager, of_products in CASES:
            sizes = {"vocab_size": vocabulary, "dim": width, "n_layers": layers}
            command = [Path(sys.executable).with_name("seqx"), "export", source, "--untrained", "-o", path]
            subprocess.run([*command, *(f"--arg={k}={v}" for k, v in sizes.items())], check=True, capture_output=True)
            model = load_source(source, SourceOptions(arguments=sizes, untrained=True)).model.eval()
            session, tokens = seqx.Session(path, threads=THREADS), torch.randint(vocabulary, (1, length))
            rivals = {"seqx": lambda s=session, t=tokens: s.run(t.numpy()), "eager": lambda m=model, t=tokens: m(t)}
            seconds = race(rivals | {"products": products_alone(path, length)})
            want = model(tokens).numpy()
            error = np.abs(session.run(tokens.numpy()) - want).max() / np.abs(want).max()
            work = f"({vocabulary}, {width}, {layers}), {length} tokens"
            print(f"{work}: the error is {error:.1e} of the largest output")
            rows.append(Row(work, seconds["seqx"], "eager PyTorch", seconds["eager"], over_eager))
            rows.append(Row(work, seconds["seqx"], "matrix products alone", seconds["products"], of_products))
    sys.exit(not report(f"{source}, {THREADS} threads", rows))


if __name__ == "__main__":
    main()
