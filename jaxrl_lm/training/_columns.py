"""Finds the columns of the data that a method can take as `data_<column>`."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl_lm.data import DataRow, Table, as_number, is_finite, normalize_key


def numeric_columns(table: Table, responses: int) -> dict[str, tuple[int, ...]]:
    """The shape per row of each column that holds a number, or one per response, in the first row that has it."""
    first = {name: row for row in reversed(table.representatives) for name, x in row.columns.items() if x is not None}
    shapes = {name: _numeric_shape(row, name, responses) for name, row in first.items()}
    return {name: shape for name, shape in shapes.items() if shape is not None}


def taken_columns(tables: Sequence[Table], names: Sequence[str], responses: int) -> dict[str, tuple[int, ...]]:
    """The shape per row of those columns among `names` that any row has. Every row must then have such a value."""
    rows = [(table, row) for table in tables for row in table.representatives]
    shapes: dict[str, tuple[int, ...]] = {}
    for name in names:
        first = next((row for _, row in rows if column_value(row.columns, name) is not None), None)
        if first is None:
            continue
        shapes[name] = (responses,) if responses and isinstance(column_value(first.columns, name), list) else ()
        wrong = [(table, row) for table, row in rows if _numeric_shape(row, name, responses) != shapes[name]]
        if wrong:
            table, row = wrong[0]
            kind = "a finite number for each response" if shapes[name] else "a finite number"
            value = column_value(row.columns, name)
            raise table.error(row, f"the method takes data_{name}, so {name!r} must be {kind}, not {value!r:.40}")
    return shapes


def column_value(columns: Mapping[str, Any], name: str) -> Any:
    """A row's column `name` or, failing that, one that differs from it only in spelling, such as `Margin`."""
    if name in columns:
        return columns[name]
    return next((value for key, value in columns.items() if normalize_key(str(key)) == normalize_key(name)), None)


def _numeric_shape(row: DataRow, name: str, responses: int) -> tuple[int, ...] | None:
    value = column_value(row.columns, name)
    if as_number(value) is not None:
        return ()
    if isinstance(value, list) and responses and 0 < len(row.responses) == len(value) and all(map(is_finite, value)):
        return (responses,)
    return None
