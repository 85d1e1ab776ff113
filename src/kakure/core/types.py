"""Type aliases that several packages share."""

from collections.abc import Iterable
from os import PathLike
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Array = np.ndarray
"""An array of any dtype."""
type Floats = NDArray[np.float64]
type Integers = NDArray[np.int64]
type Mask = NDArray[np.bool_]
type Name = str | int | float
"""The name of a state or a symbol."""
type PathName = str | PathLike[str]


class DataFrame(Protocol):
    """A data frame of any library that Narwhals supports."""

    @property
    def columns(self) -> object: ...


type Observations = ArrayLike | Iterable[object] | DataFrame
"""One sequence or several, in any form that the methods of `HMM` accept."""
