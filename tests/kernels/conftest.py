import functools
import platform

import pytest
from instruction_sets import limited_to
from op_graphs import op_model, open_session

X86 = platform.machine() in ("x86_64", "AMD64")
LEVELS = ("baseline", "avx2", "avx512") if X86 else ("baseline",)
INTEGER_LEVELS = ("avx2_vnni", "avx512_vnni") if X86 else ("dotprod",)


@functools.cache
def _session(level, name, **attributes):
    return open_session(op_model(name, **attributes), kernels=True)


@pytest.fixture(params=LEVELS, scope="module")
def kernel(request):
    """Opens an op on one instruction set. The model has no definition, so whatever runs is the kernel."""
    with limited_to(request.param):
        yield functools.partial(_session, request.param)


@pytest.fixture(params=LEVELS + INTEGER_LEVELS, scope="module")
def level(request):
    """Each instruction set that the quantised kernels are built for."""
    with limited_to(request.param):
        yield
