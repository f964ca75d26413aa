import os

import pytest

# Triton reads this when it is first imported, which torch may do for any test.
os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True, scope="session")
def threads_that_sleep():
    """Tests run side by side, so a thread that spins while it waits takes the core of the one that it waits for."""
    import onnxruntime

    class Options(onnxruntime.SessionOptions):
        def __init__(self):
            super().__init__()
            self.add_session_config_entry("session.intra_op.allow_spinning", "0")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxruntime, "SessionOptions", Options)
        yield


@pytest.fixture(autouse=True, scope="session")
def verified_passes():
    """Every graph that a test exports is verified after each pass."""
    from seqx.exporter.ir.verify import verify
    from seqx.exporter.stages import watched_by

    with watched_by(lambda name, graph: verify(graph)):
        yield
