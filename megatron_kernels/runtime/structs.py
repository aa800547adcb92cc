"""Lays out a NamedTuple as the C++ struct that it stands for, and has the compiler confirm it.

A member is a Pointer, an int (int64_t), a UInt32, a float, another NamedTuple, a tuple of one
type (an array), or anything annotated with a ctypes type. It has the name that it has in C++,
with an underscore after one that Python reserves.
"""

import ctypes
import functools
import typing
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple, NewType

Pointer = NewType("Pointer", int)
UInt32 = Annotated[int, ctypes.c_uint32]
NULL = Pointer(0)

_SCALARS: dict[Any, Any] = {Pointer: ctypes.c_void_p, int: ctypes.c_int64, float: ctypes.c_float}
_CPP_NAMES: dict[Any, str] = {
    ctypes.c_int32: "int32_t",
    ctypes.c_uint32: "uint32_t",
    ctypes.c_int64: "int64_t",
    ctypes.c_float: "float",
}


class Field(NamedTuple):
    path: str  # as C++ spells it, such as params.affine.weight
    offset: int
    scalar: Any  # its ctypes type


def struct_of(**members: Any) -> Any:
    """A ctypes struct. It can be made from nested tuples."""
    return type("Struct", (ctypes.Structure,), {"_fields_": list(members.items())})


@functools.cache
def layout(hint: Any) -> Any:
    """The ctypes type for an annotation."""
    if hint in _SCALARS:
        return _SCALARS[hint]
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return arguments[1]
    if origin is tuple:
        return layout(arguments[0]) * len(arguments)
    return struct_of(**members(hint))


def members(named_tuple: Any) -> dict[str, Any]:
    hints = named_tuple.__annotations__
    return {name.removesuffix("_"): layout(hint) for name, hint in hints.items()}


def fields(kind: Any, path: str = "", offset: int = 0) -> Iterator[Field]:
    """Every number and pointer in a ctypes type."""
    if issubclass(kind, ctypes.Structure):
        for name, member in kind._fields_:  # type: ignore[misc]
            start = offset + getattr(kind, name).offset
            yield from fields(member, f"{path}.{name}" if path else name, start)
    elif issubclass(kind, ctypes.Array):
        element: Any = kind._type_
        for index in range(ctypes.sizeof(kind) // ctypes.sizeof(element)):
            yield from fields(element, f"{path}[{index}]", offset + index * ctypes.sizeof(element))
    else:
        yield Field(path, offset, kind)


@functools.cache
def assertions(kind: Any) -> str:
    """C++ that compiles only if the exported kernel's Arguments are laid out as `kind` is."""
    lines = [
        "#include <stddef.h>",
        "namespace mk {",
        "using Packed = Arguments<Exported>;",
        "#define MK_TYPE_OF(path) std::decay_t<decltype(static_cast<Packed*>(nullptr)->path)>",
    ]
    for path, offset, scalar in fields(kind):
        if scalar is ctypes.c_void_p:
            name, has_type = "a pointer", f"std::is_pointer_v<MK_TYPE_OF({path})>"
        else:
            name = _CPP_NAMES[scalar]
            has_type = f"std::is_same_v<MK_TYPE_OF({path}), {name}>"
        lines.append(
            f"static_assert(offsetof(Packed, {path}) == {offset} && {has_type}, "
            f'"Python packs {path} as {name} at byte {offset}");'
        )
    size = ctypes.sizeof(kind)
    lines.append(f'static_assert(sizeof(Packed) == {size}, "Python packs {size} bytes");')
    return "\n".join([*lines, "}\n"])
