"""Writes the C table that tells the bridge each op's signature, shape rules and code."""

from collections.abc import Iterable

from seqx.kernels.catalog import KERNELS, Kernel
from seqx.kernels.targets import INSTRUCTION_SETS, InstructionSet
from seqx.ops.program import PROGRAM
from seqx.ops.signatures import DOMAIN, VERSION, Signature


def table_source(architecture: str) -> str:
    levels = INSTRUCTION_SETS[architecture]
    names = (f'{{"{level.name}", {" | ".join(f"CPU_{flag}" for flag in level.needs) or 0}}}' for level in levels)
    parts = [
        '#include "cpu.h"',
        *(
            signature_source(kernel.signature, kernel.signature.name) + _cpu_source(kernel, levels)
            for kernel in KERNELS
        ),
        f"const InstructionSet seqx_instruction_sets[] = {braced(names)};",
        f"const int seqx_instruction_set_count = {len(levels)};",
        ops_source((kernel.signature.name for kernel in KERNELS), "cpu"),
    ]
    return "\n".join(parts)


def ops_source(names: Iterable[str], backend: str) -> str:
    """Lists each NAME_signature with its kernel, NAME_BACKEND."""
    hooks = {PROGRAM.name: ", .describe = seqx_describe_program"}
    ops = [
        f"{{.signature = &{n}_signature, .backend = &seqx_{backend}, .kernel = &{n}_{backend}{hooks.get(n, '')}}}"
        for n in names
    ]
    parts = [
        f'const char seqx_domain[] = "{DOMAIN}";',
        f"const int seqx_version = {VERSION}, seqx_op_count = {len(ops)};",
        f"Op seqx_ops[] = {braced(ops)};",
    ]
    return "\n".join(parts) + "\n"


def integer_variables(signature: Signature) -> list[str]:
    """Statements that read each size and integer attribute from `slots`."""
    numbered = enumerate([*signature.sizes, *signature.integers], len(signature.inputs + signature.outputs))
    return [f"__attribute__((unused)) const int64_t {key} = slots[{index}].integer;" for index, key in numbered]


def signature_source(signature: Signature, name: str) -> str:
    """Defines NAME_signature."""
    tensors = signature.inputs + signature.outputs
    body = [
        *integer_variables(signature),
        *(f'if (!({condition})) return "{condition}";' for condition in signature.requires),
        *(
            f"expected[{index}][{axis}] = {text.removeprefix('*')};"
            for index, tensor in enumerate(tensors)
            for axis, text in enumerate(tensor.axes)
        ),
        "return NULL;",
    ]
    described = (
        f'{{"{t.name}", "{t.shape}", TYPE_{t.dtype.upper()}, {len(t.axes)}, {int(t.shape.startswith("*"))}}}'
        for t in tensors
    )
    sources = (f"{{{index}, {axis}}}" for index, axis in signature.sizes.values())
    attributes = [*(f'"{key}"' for key in signature.integers + signature.floats), "NULL"]
    counted = (signature.inputs, signature.outputs, signature.sizes, signature.integers, signature.floats)
    counts = [len(group) for group in counted]
    return f"""
_Static_assert({len(tensors)} <= MAX_TENSORS && {sum(counts)} <= MAX_SLOTS, "{name} has too many arguments");
static const char *{name}_shapes(const Slot *slots, int64_t (*expected)[MAX_RANK]) {{ {" ".join(body)} }}
static const Signature {name}_signature = {{
    "{signature.name}", {", ".join(map(str, counts))},
    (const Tensor[]){braced(described)},
    (const SizeSource[]){braced(sources)},
    (const char *const[]){braced(attributes)},
    {name}_shapes,
}};
"""


def _cpu_source(kernel: Kernel, levels: tuple[InstructionSet, ...]) -> str:
    declarations, code = "", []
    for index, level in enumerate(levels):
        if kernel.built_for(level):
            plan, run = kernel.symbol("plan", level), kernel.symbol("run", level)
            declarations += f"PlanFunction {plan};\nRunFunction {run};\n"
            code.append(f"[{index}] = {{{plan}, {run}}}")
    entry = f"{{{kernel.phases}, (const CpuCode[{len(levels)}]){braced(code)}}}"
    return f"{declarations}static const CpuKernel {kernel.signature.name}_cpu = {entry};\n"


def braced(items: Iterable[str]) -> str:
    return "{" + ", ".join(items) + "}"
