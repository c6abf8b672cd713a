import pytest

pytest.register_assert_rewrite(f"{__name__}.dispatcher_model", f"{__name__}.fake_backend")
