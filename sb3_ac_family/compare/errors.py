"""What a comparison raises when it is asked for something that it cannot do."""

import difflib
from collections.abc import Iterable


class ComparisonError(ValueError):
    """A plan that cannot run, or a folder that cannot be read. The message says what would work."""


def nearest(name: str, valid_names: Iterable[str], cutoff: float = 0.0) -> str | None:
    """The valid name that is most like `name`, whatever its case, if any is at least `cutoff` alike."""
    by_lower_case = {valid.lower(): valid for valid in valid_names}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None
