"""What the tests of every area share."""

import pytest

pytest.register_assert_rewrite("tests.support.programs", "tests.support.driver")
