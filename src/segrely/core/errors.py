"""The one exception that bad input raises."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

MOST_PROBLEMS_SHOWN = 10_000


class InputError(Exception):
    """A fault that the user can mend. The message names the file, the cause and the fix."""

    def __init__(self, source: Path | str, cause: str, fix: str) -> None:
        super().__init__(source, cause, fix)
        self.source, self.cause, self.fix = source, cause, fix

    def __str__(self) -> str:
        return f"{self.source}: {self.cause}\n  Fix: {self.fix}"


def raise_together(
    source: Path | str, problems: Sequence[InputError], fix: str = "Mend them and run again."
) -> None:
    """Raise all problems as one error, so that a cohort is mended in one round."""
    if len(problems) == 1:
        raise problems[0]
    if problems:
        listed = "".join(f"\n- {problem}" for problem in problems[:MOST_PROBLEMS_SHOWN])
        if len(problems) > MOST_PROBLEMS_SHOWN:
            listed += f"\n- and {len(problems) - MOST_PROBLEMS_SHOWN} more"
        raise InputError(source, f"{len(problems)} problems.{listed}", fix)


@contextmanager
def collect_errors(problems: list[InputError]) -> Iterator[None]:
    """Add the block's problem to `problems`, and go on."""
    try:
        yield
    except InputError as problem:
        # A fresh one, since the traceback would keep the block's volumes in memory.
        problems.append(type(problem)(problem.source, problem.cause, problem.fix))


def cannot_read(path: Path, error: OSError, fix: str = "Check the path.") -> InputError:
    """Explain the system's refusal to read a file."""
    return InputError(path, f"it cannot be read ({error.strerror}).", fix)


def listed(names: Sequence[str], most: int = 10) -> str:
    """The first names, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
