"""The bridge's own declarations against ONNX Runtime's real header, as conda-forge's onnxruntime-cpp installs it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from seqx.kernels.build.library import BRIDGE

pytestmark = pytest.mark.edge

CONSTANTS = {
    "STATUS_FAIL": "ORT_FAIL",
    "STATUS_INVALID_ARGUMENT": "ORT_INVALID_ARGUMENT",
    "INPUT_REQUIRED": "INPUT_OUTPUT_REQUIRED",
    "INPUT_VARIADIC": "INPUT_OUTPUT_VARIADIC",
    "MEMORY_DEFAULT": "OrtMemTypeDefault",
}
# The bridge passes each enumeration as an int, and names its own copy of the custom op's structure.
REAL_TYPES = {
    "CreateStatus": ("int,", "OrtErrorCode,"),
    "CustomOpDomain_Add": ("CustomOp *", "OrtCustomOp *"),
    "KernelInfoGetAllocator": ("int,", "OrtMemType,"),
    "GetTensorElementTypeAndShapeDataReference": ("int *", "ONNXTensorElementDataType *"),
}


def assertions(declared):
    """C that compiles only if the declarations agree with the header."""
    checks = [f"(int){ours} == (int){theirs}" for ours, theirs in CONSTANTS.items()]
    for name in re.findall(r"\bTYPE_(\w+) =", declared):
        checks.append(f"(int)TYPE_{name} == (int)ONNX_TENSOR_ELEMENT_DATA_TYPE_{name.replace('FLOAT32', 'FLOAT')}")
    fields = re.findall(r"\*?(\w+)(?:\)\(.*\))?;", re.search(r"struct CustomOp \{(.*?)\};", declared, re.S)[1])
    checks += [f"offsetof(CustomOp, {field}) == offsetof(OrtCustomOp, {field})" for field in fields]
    checks += [f"offsetof(ApiBase, {name}) == offsetof(OrtApiBase, {name})" for name in ("GetApi", "GetVersionString")]
    functions = re.findall(r"X\((\d+), (\w+), ([^,]+), (.*?)\) *(?:\\\n +(?=X)|\n\n)", declared, re.S)
    assert len(functions) == len(re.findall(r"X\(\d", declared)) and len(fields) > 20
    for index, name, result, parameters in functions:
        parameters = parameters.replace("\\\n", "").replace(*REAL_TYPES.get(name, ("", "")))
        checks.append(f"offsetof(OrtApi, {name}) == {index} * sizeof(void *)")
        checks.append(f"__builtin_types_compatible_p(__typeof__(((OrtApi *)0)->{name}), {result} (*)({parameters}))")
    lines = [f'_Static_assert({check}, "differs");' for check in checks]
    return "\n".join(['#include "onnxruntime_c_api.h"', declared.replace("#pragma once", ""), *lines, ""])


def compiler_errors(declared, folder):
    prefix = os.environ.get("ONNXRUNTIME_PREFIX")
    assert prefix, "set ONNXRUNTIME_PREFIX to a folder that holds onnxruntime-cpp, as `make test-edge` does"
    header = next(Path(prefix).glob("include/**/onnxruntime_c_api.h"))
    (folder / "abi.c").write_text(assertions(declared))
    command = [sys.executable, "-m", "ziglang", "cc", "-c", f"-I{header.parent}", "abi.c"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return result.stderr if result.returncode else ""


def test_the_declarations_match_the_header(tmp_path):
    assert compiler_errors((BRIDGE / "ort_abi.h").read_text(), tmp_path) == ""


@pytest.mark.parametrize("fault", [("X(274,", "X(275,"), ("    void *KernelCompute;\n", ""), ("float *)", "double *)")])
def test_a_planted_fault_is_caught(fault, tmp_path):
    assert "differs" in compiler_errors((BRIDGE / "ort_abi.h").read_text().replace(*fault), tmp_path)
