"""The C and JavaScript drivers on a file that needs an even length and at least two rows."""

import subprocess

import edge_tools as tools
import pytest
from edge_browser import on_page, with_model
from exporting import Lambda, noise

import seqx
from seqx.deploy.packaging import package

pytestmark = pytest.mark.edge

FEED = """
#include "model.h"
#include <stdlib.h>
int main(int count, char **words) {
    static const float zeros[256];
    const void *inputs[] = {zeros};
    SeqxModel *model;
    SeqxStream *stream;
    seqx_require(seqx_load(&model_manifest, MODEL_FILE, NULL, &model));
    seqx_require(seqx_start(model, atoi(words[1]), 0, &stream));
    seqx_require(seqx_feed(stream, atoi(words[count - 1]), inputs));
}
"""


def packaged(target, folder):
    model = Lambda(lambda m, x: (x[:, ::2] + x[:, 1::2]).sum(1).squeeze())
    seqx.export(model, (noise(2, 10, 3),), folder / "m.onnx")
    package(folder / "m.onnx", target, folder / target)
    return folder / target


def test_the_c_driver_obeys_them(tmp_path):
    folder = packaged("mobile", tmp_path)
    prefix = f"ONNXRUNTIME={tools.onnxruntime_cpp()}"
    tools.run("make", prefix, cwd=folder)
    assert tools.run("./check", cwd=folder).startswith("PASS")
    (folder / "check.c").write_text(FEED)
    tools.run("make", "-B", prefix, cwd=folder)
    results = [
        subprocess.run(["./check", batch, length], cwd=folder, capture_output=True, text=True).stderr
        for batch, length in ("26", "16", "27")
    ]
    assert results == ["", "Error: the model does not take this batch\n", "Error: the model needs another length\n"]


def test_the_javascript_driver_obeys_them(tmp_path):
    folder = packaged("web", tmp_path)
    assert on_page(folder, 'return await press("#check");').startswith("PASS")
    script = """
        const run = ([batch, length]) => model.run({ x: new Float32Array(batch * length * 3) }, batch);
        const results = await Promise.allSettled([[2, 6], [1, 6], [2, 7]].map(run));
        return results.map(({ reason }) => reason?.message ?? "");
    """
    taken, one_row, odd = with_model(folder, script)
    assert (taken, one_row) == ("", "This model does not take a batch of 1.")
    assert "divided by 2" in odd
