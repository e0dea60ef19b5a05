import pytest

import thunks
from thunks._rewrite import _shipped


@pytest.fixture(scope="module")
def at_any_size():
    """Has every shipped replacement apply to small matrices, on either back end."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_shipped, "is_native", lambda: True)
        patch.setattr(_shipped, "is_large", lambda *sides: min(sides) >= 2)
        thunks.clear_caches()
        yield
    thunks.clear_caches()
