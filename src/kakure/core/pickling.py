"""Pickles that name no internal module, class or attribute, so that later releases open them.

A pickle of a public object is one call, `kakure.restore_object(version, type name, fields)`. To
change a type's fields, increment `PICKLE_VERSION`, and convert older fields in `restore_object`.
"""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any, ClassVar, Self
lazy from pickle import UnpicklingError

lazy from scipy.sparse import coo_array

PICKLE_VERSION = 1

type Fields = Mapping[str, Any]
"""Arrays, built-in values and other `Picklable` objects, by name."""

_TYPES: dict[str, type[Picklable]] = {}
_SPARSE_TYPE_NAME = "sparse array"
# Importing these defines every type that is not itself an attribute of `kakure`.
_DEFINING_NAMES = "HMM", "Fit", "Intervals"


class Picklable:
    """A base class whose instances are pickled and deep-copied as named fields.

    By default the fields are `_pickled_attributes`, or else those of a dataclass, without their
    leading underscores. kakure's classes are stored by name, and a user's subclasses as usual.
    """

    _pickled_attributes: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__.startswith("kakure."):
            _TYPES[cls.__name__] = cls

    def _to_fields(self) -> Fields:
        return {field: getattr(self, name) for field, name in self._get_attribute_names().items()}

    @classmethod
    def _from_fields(cls, fields: Fields) -> Self:
        instance, names = cls.__new__(cls), cls._get_attribute_names()
        vars(instance).update({names[field]: value for field, value in fields.items()})
        return instance

    @classmethod
    def _get_attribute_names(cls) -> dict[str, str]:
        names = cls._pickled_attributes
        if not names and dataclasses.is_dataclass(cls):
            names = tuple(field.name for field in dataclasses.fields(cls))
        return {name.removeprefix("_"): name for name in names}

    @classmethod
    def _get_pickled_type(cls) -> str | type:
        return cls.__name__ if _TYPES.get(cls.__name__) is cls else cls

    def __reduce__(self) -> tuple[object, ...]:
        return _reduce_fields(self._get_pickled_type(), self._to_fields())


class FieldRecord:
    """A field's value that is unpickled as the type `type_name`, but is not an instance of it."""

    def __init__(self, type_name: str, fields: Fields) -> None:
        self._type_name, self._fields = type_name, fields

    def __reduce__(self) -> tuple[object, ...]:
        return _reduce_fields(self._type_name, self._fields)


def _reduce_fields(object_type: str | type, fields: Fields) -> tuple[object, ...]:
    fields = {name: _wrap_sparse_array(value) for name, value in fields.items()}
    return restore_object, (PICKLE_VERSION, object_type, fields)


def _wrap_sparse_array(value: object) -> object:
    """Replace a SciPy sparse array by its entries, since its class is in a private module."""
    if not hasattr(value, "tocoo"):
        return value
    entries = value.tocoo()
    fields = {"values": entries.data, "indices": entries.coords, "shape": entries.shape}
    return FieldRecord(_SPARSE_TYPE_NAME, fields)


def restore_object(version: int, object_type: str | type[Picklable], fields: Fields) -> object:
    """Rebuild a pickled object. Pickles name this function, so its signature never changes."""
    if version > PICKLE_VERSION:
        raise _build_newer_release_error(f"has version {version} of the format")
    if not isinstance(object_type, str):
        return object_type._from_fields(fields)
    if object_type == _SPARSE_TYPE_NAME:
        entries = fields["values"], fields["indices"]
        return coo_array(entries, fields["shape"])
    for name in object_type, *_DEFINING_NAMES:
        if object_type not in _TYPES:
            getattr(sys.modules["kakure"], name, None)  # Triggers a lazy import.
    if object_type not in _TYPES:
        raise _build_newer_release_error(f"has the unknown type {object_type!r}")
    return _TYPES[object_type]._from_fields(fields)


restore_object.__module__ = "kakure"


def _build_newer_release_error(description: str) -> Exception:
    return UnpicklingError(f"The pickle {description}. Upgrade kakure to open it.")
