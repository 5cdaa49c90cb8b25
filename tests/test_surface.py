"""What was released keeps working. docs/compatibility.md says what is public."""

import pytest

from tests import surface


@pytest.fixture(scope="module")
def found():
    return surface.surface()


def test_nothing_that_was_released_has_gone(found):
    assert sorted(surface.pinned() - found) == []


def test_all_that_is_public_is_pinned(found):
    assert sorted(found - surface.pinned()) == [], "run `python -m tests.surface`"


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda a, b=1, c=None, *, d=2: None, False),
        (lambda a, b=1, *, d=2, e=None: None, False),
        (lambda a, c=None, b=1, *, d=2: None, True),
        (lambda a, b=3, *, d=2: None, True),
        (lambda a, b=1, *, d=2, e: None, True),
        (lambda x, b=1, *, d=2: None, True),
        (lambda a, b=1: None, True),
    ],
)
def test_only_a_signature_that_breaks_callers_loses_a_line(changed, breaks):
    before = set(surface._call("f", lambda a, b=1, *, d=2: None))
    assert bool(before - set(surface._call("f", changed))) == breaks
