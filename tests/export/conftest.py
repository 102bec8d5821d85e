import logging

import pytest


@pytest.fixture(scope="module", autouse=True)
def disable_structured_tracing():
    """pytest adds a handler to this logger, for which torch would log every traced operator."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch._logging._internal.trace_log", logging.Logger("torch.__trace"))
        yield
