"""The resident runner: steps go straight to the workers, and results are merged up a tree of them."""

from functools import cached_property, partial

from daskboost.runners.cluster.reduce_tree import Branches
from daskboost.runners.cluster.runner import ClusterRunner
from daskboost.runners.cluster.transport import Parcel, Reply, merge_replies
from daskboost.shards.step import Step


class ResidentRunner(ClusterRunner):
    name = "resident"

    @cached_property
    def _branches(self) -> Branches:
        return Branches(self.courier)

    def _exchange(self, step: Step, request: Parcel, addresses: list[str], serial: int) -> Reply:
        replies = self._branches.exchange(request, addresses, partial(self.watch.check, addresses))
        arrived = sum(reply.nbytes for reply in replies)
        self.traffic.bytes_to_driver += arrived
        return merge_replies(step, replies, arrived + len(replies) * request.nbytes)

    def _settle(self) -> None:
        self._branches.close()  # The tree may take another shape.
        super()._settle()

    def close(self) -> None:
        self._branches.close()
        super().close()
