import os

import pytest

# Triton reads this when it is first imported, which torch may do for any test.
os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True, scope="session")
def verified_passes():
    """Every graph that a test exports is verified after each pass."""
    from seqx.exporter.ir.verify import verify
    from seqx.exporter.stages import watched_by

    with watched_by(lambda name, graph: verify(graph)):
        yield
