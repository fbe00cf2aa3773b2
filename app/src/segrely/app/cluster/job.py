"""What runs inside a job."""

import logging
import os
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from submitit.helpers import DelayedSubmission

from segrely.core.errors import InputError
from segrely.core.runtime.allocator import reuse_freed_memory
from segrely.core.runtime.console import console

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Failure:
    reason: str
    # Bad input, which another attempt would only meet again.
    problem: InputError | None = None


@dataclass(frozen=True)
class ClusterJob:
    name: str
    work: Callable[[], Any]
    # None removes a variable.
    environment: Mapping[str, str | None]

    def __call__(self) -> Any:
        """The work's value, or a `Failure`: submitit would keep only the text of an error."""
        for name, value in self.environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        reuse_freed_memory()
        # Or submitit's handlers would repeat each line.
        logging.getLogger("segrely").propagate = False
        with console(debug=True):
            log.info("Starting %s", self.name)
            try:
                return self.work()
            except InputError as problem:
                log.info("Error: %s", problem)
                return Failure(f"{problem.source}: {problem.cause}", problem)
            except Exception as error:
                traceback.print_exc()
                return Failure(f"{type(error).__name__}: {error}")

    def checkpoint(self) -> DelayedSubmission:
        """submitit calls this at a time limit or a pre-emption, and requeues what it returns."""
        return DelayedSubmission(self)
