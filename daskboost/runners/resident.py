"""The resident runner: steps go straight to the workers, and results are merged up a tree of them."""

from daskboost.runners.cluster import ClusterRunner
from daskboost.runners.messages import Parcel, Reply, merge_replies
from daskboost.shards.step import Step


class ResidentRunner(ClusterRunner):
    name = "resident"

    def _exchange(self, step: Step, request: Parcel, addresses: list[str], serial: int) -> Reply:
        replies = self.watch.result(self.courier.spread(request, addresses), addresses)
        arrived = sum(reply.nbytes for reply in replies)
        self.traffic.bytes_to_driver += arrived
        return merge_replies(step, replies, arrived + len(replies) * request.nbytes)
