"""NumPy's .npy files."""

import numpy as np

from kakure.core.errors import InputError, Location
from kakure.core.types import Array
from kakure.data.values import attach_symbols, factorize_column
from kakure.io.database import Database
from kakure.io.files import InputFile
from kakure.io.formats.dialect import generate_column_names
from kakure.io.formats.parse_options import ParseOptions
from kakure.io.formats.table import SqlTable
from kakure.io.limits import MAX_COLUMNS, require_at_most


def read_npy(file: InputFile, database: Database, options: ParseOptions) -> SqlTable:
    location = Location(file=file.name)
    try:
        with np.errstate(over="raise"):
            array = np.load(file.path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # The header is a Python literal, whose parser raises many types.
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"the file is not a plain NumPy array: {cause}", location=location
        ) from None
    names = array.dtype.names
    if not array.nbytes or array.ndim not in ((1,) if names else (1, 2)):
        expected = "expected shape (steps,) or (steps, features)"
        raise InputError(f"{expected}, got {array.shape}.", location=location)
    arrays = [array[name] for name in names] if names else array.reshape(len(array), -1).T
    require_at_most(len(arrays), MAX_COLUMNS, "columns", location=location)
    try:
        columns = list(
            zip(
                names or generate_column_names(len(arrays)),
                map(_convert_column, arrays),
                strict=True,
            )
        )
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the array holds neither numbers nor text: {error}.", location=location
        ) from None
    table = SqlTable(file.name, database, database.register_arrays(columns), options)
    table.has_header = bool(names)
    return table


def _convert_column(column: Array) -> Array:
    """Return the column in a dtype that DuckDB accepts."""
    if column.ndim == 1 and column.dtype.kind in "biuf":
        return column.astype(np.float64 if column.dtype.kind == "f" else column.dtype.name)
    text = column.astype(str)
    # Validate the code points, which NumPy does not.
    text.astype(text.dtype.newbyteorder("<")).tobytes().decode("utf-32-le")
    symbols, codes = factorize_column(np.array(list(map(str, text)), dtype=object))
    return attach_symbols(codes, symbols)
