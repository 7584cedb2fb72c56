from tests.formats.public_api import as_text, current, listed


def test_the_public_api_is_the_listed_one():
    now, pinned = current(), listed()
    gone, new = as_text(pinned - now), as_text(now - pinned)
    assert not gone, f"Removed or changed, which breaks those who use it:\n{gone}"
    assert not new, f"Added. Document it, and run `python -m tests.formats.public_api`:\n{new}"
