"""Readers and writers for tables, BED, FASTA, CoNLL-U, plain text, models and streams."""

from kakure.io.dataset import Dataset
from kakure.io.memory_map import mapped
from kakure.io.pickles import read_pickle
from kakure.io.reader import read

__all__ = ["Dataset", "mapped", "read", "read_pickle"]
