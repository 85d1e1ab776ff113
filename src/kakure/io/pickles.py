"""The reader for pickles of any release."""

from typing import Any

from kakure.core.types import PathName
lazy from kakure.io.serialization.legacy_pickle import load_pickle  # It loads Numba.


def read_pickle(path: PathName) -> Any:
    """Open a pickle that any release of kakure wrote, also if it is a container of such objects.

    Only the models and results of the first release need this: `pickle.load` opens its
    estimators, and every later pickle. Its models treat each row as one step, so their `time_step`
    is "rows". Like `pickle.load`, this can run arbitrary code: open only files that you trust.

    Parameters
    ----------
    path : path
        The pickle file.

    Returns
    -------
    object
        The pickled value, with instances of the present classes.
    """
    return load_pickle(path)
