"""Data on Dask workers. Dask is imported only when such data are passed."""

from kakure.cluster.partitions import PartitionSet, is_distributed
from kakure.cluster.sequences import DistributedSequences

__all__ = ["DistributedSequences", "PartitionSet", "is_distributed"]
