import platform

import pytest
from instruction_sets import limited_to

LEVELS = ("baseline", "avx2", "avx512") if platform.machine() in ("x86_64", "AMD64") else ("baseline",)


@pytest.fixture(params=LEVELS)
def level(request):
    """Each instruction set in turn. Gives its number, which makes the seeds differ."""
    with limited_to(request.param):
        yield LEVELS.index(request.param)
