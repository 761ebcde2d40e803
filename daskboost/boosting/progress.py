"""What a fit shows and tells while it runs."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, NamedTuple, Self

from daskboost.boosting.evaluation import Measured
from daskboost.options import Options
from daskboost.runtime.dask_internals import current_worker

_QUIET_SECONDS = 2.0  # A fit that ends sooner shows no bar.


ModelAfter = Callable[[int], Any]  # It gives the model after a number of rounds.


class _Counts(NamedTuple):
    round: int  # the number of rounds done
    n_rounds: int  # the number asked for
    metrics: Measured  # the latest values, as in ``metrics["valid_0"]["rmse"]``


class Progress(_Counts):
    """What a callback is given after each round: the named tuple (round, n_rounds, metrics), and `model`."""

    model_after: ModelAfter | None = None

    @cached_property
    def model(self) -> Any:
        """The model after this round, which is put together only if it is asked for. In `cv`, a list of the folds'."""
        return self.model_after and self.model_after(self.round)


def is_logged(options: Options, n_done: int) -> bool:
    """Return whether `verbose` asks for a line after this many rounds."""
    period = int(options.verbose or 0)
    return bool(period) and (n_done % period == 0 or n_done == options.n_estimators)


class Display:
    """Follows the phases of a fit with one progress bar and a clock, and prints the lines that `verbose` asks for."""

    def __init__(self, verbose: bool | int | None, client: Any) -> None:
        """With a client, each phase is also a Dask span."""
        self._client, self._phase_ends = client, ExitStack()
        self.seconds: dict[str, float] = {}  # Of each phase that has ended.
        # A notebook's stream is no terminal, yet someone is watching it; a worker's may be one, with nobody there.
        is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self.has_bar = verbose is None and is_watched and current_worker() is None
        self._shows_from = time.monotonic() + _QUIET_SECONDS
        self._bar: Any = None

    def begin(self, phase: str, unit: str, total: int | None = None, done: int = 0) -> None:
        self.end_phase()
        self._phase_ends.enter_context(self._timed(phase.lower()))
        if self._client is not None:
            from distributed import span

            self._phase_ends.enter_context(span("daskboost", phase.lower()))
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
            self._phase_ends.callback(self._bar.close)

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[phase] = self.seconds.get(phase, 0.0) + time.perf_counter() - began

    def set_total(self, total: int) -> None:
        if self._bar is not None:
            self._bar.total = total

    def advance(self, count: int) -> None:
        if self._bar is not None:
            self._bar.update(count)

    def show(self, progress: Progress, logs: bool) -> None:
        if logs:
            print(f"[{progress.round}]", *_texts(progress.metrics), sep="  ", flush=True)
        if self._bar is not None:
            self._bar.set_postfix_str("".join(_texts(progress.metrics)[-1:]), refresh=False)
            self._bar.update()

    def end_phase(self) -> None:
        self._phase_ends.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end_phase()


def _texts(measured: Measured) -> list[str]:
    return [f"{name} {metric}: {value:.6g}" for name, values in measured.items() for metric, value in values.items()]
