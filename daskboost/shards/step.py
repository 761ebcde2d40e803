"""What a runner carries to the shards."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from daskboost.shards.store import StepContext

TRAINING_SET = 0  # Evaluation sets follow, from 1.


class Step(ABC):
    """One request from the driver. It is small, picklable and safe to run twice.

    Row state is a cache: a shard brings itself up to date from the journal and the step, whatever it last saw.
    """

    data_set: int = TRAINING_SET

    # Which shards one call of `run` must see together:
    # "any": whichever suit the runner, each shard once.
    # "voter": all shards of one or more voters, each voter once.
    # "all": every shard, once on each participant, which takes its own share of the work by `context.participant`.
    scope: Literal["any", "voter", "all"] = "any"

    @abstractmethod
    def run(self, context: "StepContext") -> Any:
        """The result for the visited shards. It may live in the visit's buffers, until the next step."""

    def export(self, result: Any) -> Any:
        """A compact result for merging or sending, which may still use the buffers. The driver accepts either form."""
        return result

    @abstractmethod
    def merge(self, results: list[Any]) -> Any:
        """Combine exported results into another, in any order and grouping, without changing them."""
