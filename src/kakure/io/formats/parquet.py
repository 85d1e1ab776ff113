"""Parquet files. DuckDB parses their cells, and Arrow passes their columns through unchanged."""

from collections.abc import Collection, Sequence

lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from kakure.core.errors import InputError, Location, RowError
from kakure.core.types import Array
from kakure.data import frames
from kakure.io.database import Database, QueryError, Relation, format_sql_literal
from kakure.io.files import InputFile
from kakure.io.formats.parse_options import ParseOptions
from kakure.io.formats.table import SqlTable
from kakure.io.limits import MAX_COLUMNS, require_at_most, require_memory

_BYTES_PER_CELL = 16  # One copy in the database, and one array.


def describe_parquet(
    file: InputFile, database: Database, extra_arguments: str = ""
) -> tuple[list[str], str]:
    """Return the original column names, and the SQL expression that reads the file.

    The names come from the schema, as DuckDB renames the second of two such as "t" and "T".
    """
    fields = database.execute_query(
        f"SELECT name, num_children FROM parquet_schema({format_sql_literal(file.path)})"
    )
    header, descendant_count = [], 0
    for name, child_count in fields[1:]:
        header += [name] * (descendant_count == 0)
        descendant_count = max(descendant_count - 1, 0) + (child_count or 0)
    require_at_most(len(header), MAX_COLUMNS, "columns", location=Location(file=file.name))
    path = format_sql_literal(file.path)
    return header, f"read_parquet({path}, hive_partitioning = false{extra_arguments})"


class ParquetTable(SqlTable):
    def __init__(self, file: InputFile, database: Database, options: ParseOptions) -> None:
        self._file = file
        try:
            header, source = describe_parquet(file, database)
            relation = Relation.from_expressions(
                header, (f"#{i + 1}" for i in range(len(header))), source
            )
            super().__init__(file.name, database, relation, options)
            self.row_count = database.fetch_value(f"SELECT count(*) FROM {self.source}")
        except QueryError as error:
            raise InputError(
                f"the Parquet file is damaged: {error}", location=Location(file=file.name)
            ) from None

    def retain_columns(self, columns: Collection[int]) -> None:
        super().retain_columns(columns)
        size = _BYTES_PER_CELL * self.row_count * len(self._retained_columns)
        require_memory(size, f"Reading {self.row_count:,} rows of {self.name}")

    def _parse_times(self, column: int) -> Array:
        if self._sql_types[column] == "VARCHAR" or self.options.time_format:
            return super()._parse_times(column)
        name = self.header[column]
        try:
            return frames.FrameAdapter(self._read_arrow([name])).get_times(name)
        except RowError as error:
            raise InputError(
                error.reason, location=self.get_location(error.step), hint=error.hint
            ) from None

    def to_arrow(self, database: Database) -> pa.Table:
        return self._read_arrow(None)

    def _read_arrow(self, names: Sequence[str] | None) -> pa.Table:
        try:
            with pq.ParquetFile(self._file.path, pre_buffer=False) as file:
                table = file.read(names, use_threads=False)
            table.validate(full=True)
        except (pa.ArrowException, OSError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise InputError(
                f"the Parquet file is damaged: {reason}", location=Location(file=self.name)
            ) from None
        return table
