import gc
import threading

import pytest

from orchestrator.compat.python import current_frames


@pytest.mark.parametrize("collecting", [True, False])
def test_reading_the_stacks_leaves_the_collector_as_the_user_set_it(collecting):
    (gc.enable if collecting else gc.disable)()
    try:
        assert threading.get_ident() in current_frames()
        assert gc.isenabled() is collecting
    finally:
        gc.enable()
