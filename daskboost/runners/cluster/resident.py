"""The resident runner: steps go straight to the workers, and results are merged up a tree of them."""

from functools import cached_property, partial

from daskboost.runners.cluster.reduce_tree import ChildConnections
from daskboost.runners.cluster.runner import ClusterRunner
from daskboost.runners.cluster.transport import Payload, Reply, merge_replies
from daskboost.shards.step import Step


class ResidentRunner(ClusterRunner):
    name = "resident"

    @cached_property
    def _children(self) -> ChildConnections:
        return ChildConnections(self.rpc)

    def _exchange(self, step: Step, request: Payload, addresses: list[str], serial: int) -> Reply:
        replies = self._children.exchange(request, addresses, partial(self.monitor.check, addresses))
        arrived = sum(reply.nbytes for reply in replies)
        self.traffic.bytes_to_driver += arrived
        return merge_replies(step, replies, arrived + len(replies) * request.nbytes)

    def _rebalance(self) -> None:
        self._children.close()  # The tree may take another shape.
        super()._rebalance()

    def close(self) -> None:
        self._children.close()
        super().close()
