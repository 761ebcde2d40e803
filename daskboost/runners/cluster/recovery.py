"""Trying again after a worker is lost, which the driver does for a step and the caller for a driver."""

import time
from collections.abc import Callable

from daskboost.runtime.errors import TrainingInterrupted, WorkerLost
from daskboost.runtime.spilling import ScratchError

_MAX_ATTEMPTS = 10  # A step that kills every worker it meets must not be tried for ever.


def with_recovery[T](action: Callable[[], T], on_loss: Callable[[str], None]) -> T:
    """Return the result of `action`. Before each new attempt it calls `on_loss`, the first time with the cause."""
    for attempt in range(_MAX_ATTEMPTS):
        try:
            return action()
        except WorkerLost as error:
            cause = str(error)
        except ScratchError as error:
            raise TrainingInterrupted(str(error)) from error
        time.sleep(0.1 * attempt)  # The scheduler may have yet to notice.
        on_loss("" if attempt else cause)
    raise TrainingInterrupted(
        f"A step failed {_MAX_ATTEMPTS} times in a row, the last time because {cause}. "
        "The workers' logs and `client.get_events()` say why they were lost."
    )
