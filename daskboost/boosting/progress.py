"""What a fit shows and tells while it runs."""

import sys
import time
from typing import Any, NamedTuple, Self

from daskboost.boosting.evaluation import Measured
from daskboost.runtime.dask_internals import current_worker

_QUIET_SECONDS = 2.0  # A fit that ends sooner shows no bar.


class Progress(NamedTuple):
    """What a callback is given after each round."""

    round: int  # the number of rounds done
    n_rounds: int  # the number asked for
    metrics: Measured  # the latest values, as in ``metrics["valid_0"]["rmse"]``


class Display:
    """One progress bar that follows the phases of a fit, and the lines that `verbose` asks for."""

    def __init__(self, verbose: bool | int | None) -> None:
        self._period = int(verbose or 0)
        # A notebook's stream is no terminal, yet someone is watching it; a worker's may be one, with nobody there.
        is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self.has_bar = verbose is None and is_watched and current_worker() is None
        self._shows_from = time.monotonic() + _QUIET_SECONDS
        self._bar: Any = None

    def begin(self, phase: str, unit: str, total: int | None = None, done: int = 0) -> None:
        self._close()
        if self.has_bar:
            from tqdm import tqdm

            delay = max(0.0, self._shows_from - time.monotonic())
            self._bar = tqdm(
                desc=phase,
                unit=unit,
                unit_scale=unit == "row",
                total=total,
                initial=done,
                delay=delay,
                miniters=1,  # Otherwise a burst of quick updates makes it skip the slow ones that follow.
                leave=False,
            )

    def set_total(self, total: int) -> None:
        if self._bar is not None:
            self._bar.total = total

    def advance(self, count: int) -> None:
        if self._bar is not None:
            self._bar.update(count)

    def logs(self, n_done: int, n_rounds: int) -> bool:
        """Return whether this round gets a line."""
        return bool(self._period) and (n_done % self._period == 0 or n_done == n_rounds)

    def show(self, progress: Progress) -> None:
        if self.logs(progress.round, progress.n_rounds):
            print(f"[{progress.round}]", *_texts(progress.metrics), sep="  ", flush=True)
        if self._bar is not None:
            self._bar.set_postfix_str("".join(_texts(progress.metrics)[-1:]), refresh=False)
            self._bar.update()

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()


def _texts(measured: Measured) -> list[str]:
    return [f"{name} {metric}: {value:.6g}" for name, values in measured.items() for metric, value in values.items()]
