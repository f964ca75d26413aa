"""One fused op on ONNX Runtime's own ops. The model has no definition, so whatever runs is the rewritten form."""

from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort
from op_graphs import op_model

from seqx.runtime.graph_edits import ORT_VERSION
from seqx.runtime.stock.draft import Target
from seqx.runtime.stock.products import signed_products_are_exact
from seqx.runtime.stock.rewriting import rewritten


def stock_form(name, attributes, inputs, varying, opset=17, signed=True):
    """The inputs that are not `varying` are constants."""
    model = op_model(name, opset, **attributes)
    for value in [value for value in model.graph.inputs if value.name not in varying]:
        model.graph.inputs.remove(value)
        value.const_value = ir.tensor(inputs[value.name], name=value.name)
        model.graph.register_initializer(value)
    return rewritten(
        ir.to_proto(model).SerializeToString(), Path(), Target(ORT_VERSION, signed and signed_products_are_exact())
    )


def loaded(form):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return form.load(options)


def run_stock(name, attributes, inputs, varying, **options):
    session = loaded(stock_form(name, attributes, inputs, varying, **options))
    return session.run(None, {name: inputs[name] for name in varying})
