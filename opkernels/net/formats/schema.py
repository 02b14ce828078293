"""Define protobuf messages from one line of text each, with only the fields that a reader needs."""

import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from opkernels.net.formats import files

_Field = descriptor_pb2.FieldDescriptorProto
_FIELD = re.compile(r"(?:(\d+)\.)?(\w+):([\w|]+)(\[\])?(?:=(\S+))?")


def messages(**fields: str) -> Any:
    """Define one message per keyword, and return the class of the first.

    A field is written `number.name:type[]=default`, and an enum's type is written `A|B`. The text
    format does not use field numbers, so a schema for it may leave them out.
    """
    file = descriptor_pb2.FileDescriptorProto(name="schema", syntax="proto2")
    for name, line in fields.items():
        described = file.message_type.add(name=name)
        for place, text in enumerate(line.split(), 1):
            ((number, field, kind, repeated, default),) = _FIELD.findall(text)
            added = described.field.add(
                name=field, number=int(number or place), default_value=default or None,
                label=_Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL,
            )  # fmt: skip
            if "|" in kind:
                added.type, added.type_name = _Field.TYPE_ENUM, f".{name}.{field.upper()}_ENUM"
                values = [{"name": v, "number": i} for i, v in enumerate(kind.split("|"))]
                described.enum_type.add(name=f"{field.upper()}_ENUM", value=values)
            elif kind in fields:
                added.type, added.type_name = _Field.TYPE_MESSAGE, f".{kind}"
            else:
                added.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(next(iter(fields))))


def enum_name(parent: Any, field: str) -> str:
    """Return the name of an enum field's value."""
    values = parent.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return str(values[getattr(parent, field)].name)


def decoded(kind: Any, path: files.Source, wanted: files.Format) -> Any:
    try:
        return kind.FromString(files.content(path))
    except message.DecodeError as error:
        raise files.format_error(path, wanted) from error
