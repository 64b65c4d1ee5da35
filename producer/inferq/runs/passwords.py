"""Keeps the passwords in URLs out of a run's output."""

import re

import pyarrow as pa

# The second form is a password with an unescaped / ? or #, which cannot be taken for a port.
_LOGIN = r"""://[^\s/?#:"<>\[]*:(?:[^\s/?#"<>]*|(?!\d*[/?#])[^\s"<>@]*)@"""
_IN_TEXT, _IN_BYTES = re.compile(_LOGIN), re.compile(_LOGIN.encode())


def may_be_in(data: bytes) -> bool:
    return bool(_IN_BYTES.search(data))


def from_text(text: str) -> str:
    return _IN_TEXT.sub("://", text) if "@" in text else text


def from_table(table: pa.Table) -> pa.Table:
    """The same object if it has none."""
    for index, field in enumerate(table.schema):
        if re.search("string|json", str(field.type)):
            values = table[index].to_pylist()
            if (cleaned := _from_value(values)) != values:
                table = table.set_column(index, field, pa.array(cleaned, field.type))
    return table


def _from_value(value: object) -> object:
    if isinstance(value, list | tuple):
        return type(value)(map(_from_value, value))
    if isinstance(value, dict):
        return {key: _from_value(each) for key, each in value.items()}
    return from_text(value) if isinstance(value, str) else value
