"""A persistent cache of E-step results, from which an interrupted fit resumes.

A fit is deterministic. To resume one, it is enough to run it again and read each completed E-step
from the cache, whichever stage the search had reached.

A record is a checksum and an .npz archive of plain arrays, so reading one executes no code.
"""

import hashlib
import io
import sqlite3
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from zipfile import BadZipFile

import numpy as np

from kakure.backends.protocol import ExpectedStatistics
from kakure.core.errors import InputError
from kakure.core.types import Floats, PathName
from kakure.core.version import __version__
from kakure.data.sequences import PartitionedSequences, Sequences
from kakure.emissions import Emissions
from kakure.io.serialization.fingerprint import compute_digest
from kakure.parameters.statistics import Statistics
from kakure.transitions import Chain

_SQLITE_APPLICATION_ID = 0x6B616B75
_FORMAT_VERSION = 2  # Version 1 stored pickles.
_CHECKSUM_SIZE = hashlib.sha256().digest_size


class Checkpoint:
    """An SQLite file of E-step results, keyed by a digest of the data, settings and model."""

    def __init__(self, path: PathName, data: PartitionedSequences, *settings: object) -> None:
        self._path = path
        self._context_digest = compute_digest(
            __version__, *settings, *data.map_reduce(_compute_data_digest)
        )
        self._execute_statement(
            "create table if not exists passes (key blob primary key, result blob)"
        )

    def _execute_statement(self, statement: str, *values: bytes) -> tuple[bytes] | None:
        try:
            with closing(sqlite3.connect(self._path, isolation_level=None)) as connection:
                if not connection.execute("pragma page_count").fetchone()[0]:
                    connection.execute(f"pragma application_id = {_SQLITE_APPLICATION_ID}")
                if (
                    connection.execute("pragma application_id").fetchone()[0]
                    != _SQLITE_APPLICATION_ID
                ):
                    raise sqlite3.DatabaseError("the file belongs to another program")
                row: tuple[bytes] | None = connection.execute(statement, values).fetchone()
                return row
        except (sqlite3.Error, UnicodeError) as error:  # SQLite may quote damaged text.
            raise InputError(f"cannot use {self._path}: {error}.", argument="checkpoint") from None

    def get_or_compute(
        self, chain: Chain, emissions: Emissions, compute: Callable[[], ExpectedStatistics]
    ) -> ExpectedStatistics:
        """Return the cached statistics at these parameters, or call `compute` and cache them.

        A record that is corrupt or in another format is recomputed and replaced.
        """
        graph = chain.graph
        model = graph.row_offsets, graph.targets, chain.probabilities, chain.coefficients, emissions
        key = compute_digest(self._context_digest, type(chain.model).__name__, *model)
        row = self._execute_statement("select cast(result as blob) from passes where key = ?", key)
        if row and row[0]:
            checksum, archive = row[0][:_CHECKSUM_SIZE], row[0][_CHECKSUM_SIZE:]
            is_intact = checksum == hashlib.sha256(key + archive).digest()
            if is_intact and (cached := _decode_statistics(archive, graph.n_edges)):
                return cached
        statistics = compute()
        archive = _encode_statistics(statistics)
        checksum = hashlib.sha256(key + archive).digest()
        self._execute_statement("replace into passes values (?, ?)", key, checksum + archive)
        return statistics


@dataclass
class _CheckpointRecord(Statistics):
    """The fields of `ExpectedStatistics`, in the types that `to_arrays` stores."""

    format_version: int
    log_likelihood: float
    counts: Floats
    emissions: Statistics | None
    transitions: Statistics | None
    approximate_fields: list[str]


def _encode_statistics(statistics: ExpectedStatistics) -> bytes:
    record = _CheckpointRecord(
        _FORMAT_VERSION,
        statistics.log_likelihood,
        statistics.counts,
        statistics.emissions,
        statistics.transitions,
        sorted(statistics.approximate_fields),
    )
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **record.to_arrays())
    return buffer.getvalue()


def _decode_statistics(archive: bytes, n_edges: int) -> ExpectedStatistics | None:
    """Invert `_encode_statistics`. Return None if `archive` is in any other format."""
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(archive), allow_pickle=False) as arrays:
            record = _CheckpointRecord.from_arrays(arrays)
        if record.format_version != _FORMAT_VERSION or np.shape(record.counts) != (n_edges,):
            return None
        return ExpectedStatistics(
            record.log_likelihood,
            record.counts,
            record.emissions,
            record.transitions,
            frozenset(record.approximate_fields),
        )
    except BadZipFile, EOFError, TypeError, ValueError:
        return None


def _compute_data_digest(data: Sequences) -> list[bytes]:
    arrays = data.values, data.offsets, data.weights, data.transition_inputs, data.transition_powers
    missing_lags = data.missing_lags and data.missing_lags.arrays
    return [compute_digest(*arrays, data.state_mask, data.start_weights, missing_lags)]
