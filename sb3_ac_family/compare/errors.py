"""What a comparison raises when it is asked for something that it cannot do."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class ComparisonError(ValueError):
    """A plan that cannot run, or a folder that cannot be read. The message says what would work."""


class Problems:
    """Gathers errors, so that the user sees them all at once."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    @contextmanager
    def noting(self, subject: str) -> Iterator[None]:
        try:
            yield
        except ComparisonError as error:
            self.messages.append(str(error))
        except Exception as error:  # Envs, wrappers and algorithms can raise anything.
            self.messages.append(f"{subject}: {type(error).__name__}: {error}")

    def raise_any(self) -> None:
        if self.messages:
            raise ComparisonError("\n".join(dict.fromkeys(self.messages)))


def nearest(name: str, valid_names: Iterable[str], cutoff: float = 0.0) -> str | None:
    """The valid name that is most like `name`, whatever its case, if any is at least `cutoff` alike."""
    by_lower_case = {valid.lower(): valid for valid in valid_names}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None
