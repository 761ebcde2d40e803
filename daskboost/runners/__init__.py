"""Transports that run one step on every shard and merge the results."""
