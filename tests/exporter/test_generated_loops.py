"""Random loop bodies: whatever is generated must export, match and, if it runs forward, stream."""

import torch
from exporting import Lambda, export_and_compare, noise
from hypothesis import given, settings
from hypothesis import strategies as st

LEAVES = ["h", "g", "h", "g", "x[:, t]", "x[:, t, :1]", "m.w", "(x[:, t] * 0 + 1 / (t + 2))"]
FORMS = [
    "({} + {}) / 2",
    "({} - {}) / 2",
    "{} * torch.sigmoid({})",
    "torch.tanh({} * {})",
    "torch.maximum({}, {})",
    "torch.lerp({}, {}, 0.3)",
    "torch.where(x[:, t] > 0, {}, {})",
    "m.mix({} + x[:, t]) / 2 + {} / 4",
    "({} + x[:, t]).mean(-1, keepdim=True) / 2 + {} / 4",
]
expressions = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.builds(lambda form, a, b: f"({form.format(a, b)})", st.sampled_from(FORMS), inner, inner),
    max_leaves=5,
)
starts = st.sampled_from(["torch.zeros_like(x[:, 0])", "x[:, 0]", "m.w", "m.w.expand(len(x), 4)"])
steps = st.sampled_from(["range(x.shape[1])", "range(1, x.shape[1])", "reversed(range(x.shape[1]))"])

TEMPLATE = """
def forward(m, x):
    h, g, y = {}, {}, x.clone()
    for t in {}:
        h = {} + x[:, t] / 4
        g = {} if t == 0 and {} else {} + x[:, t] / 8
        y[:, t] = {} + h - g
    return y
"""


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(starts, starts, steps, expressions, expressions, st.booleans(), expressions, expressions)
def test_generated_loop(tmp_path_factory, h, g, order, update, first, differs, other, output):
    namespace, backward = {"torch": torch}, "reversed" in order
    source = TEMPLATE.format(h, g, order, update, f"{first} + h", differs, other, output)
    exec(source if differs else source.replace("t == 0 and ", ""), namespace)
    torch.manual_seed(0)
    model = Lambda(namespace["forward"], w=noise(4), mix=torch.nn.Linear(4, 4))
    export_and_compare(model, noise(2, 40, 4), tmp_path_factory.mktemp("loop") / "m.onnx", streams=not backward)
