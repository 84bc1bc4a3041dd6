"""Reads Parquet, and gives the rows of any Arrow data as JSON would."""

import contextlib
import decimal
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO

from jaxrl_lm.data._json import parse_json
from jaxrl_lm.data._parts import MAX_CHARACTERS, TOO_DEEP, TOO_LONG, Part, Records
from jaxrl_lm.errors import UserError, summarize

_BATCH = 16  # Few, so that rows which are too large are met before many of them are unpacked.
# With a buffer of its own, a column is read page by page, and not a whole group of rows at once.
_OPTIONS = {
    "page_checksum_verification": True,
    "arrow_extensions_enabled": True,
    "buffer_size": 2**20,
    "pre_buffer": False,
}


def read_parquet(file: BinaryIO, part: Part, *, copy: bool) -> Records:
    """The format is read from its end, so a stream needs a `copy` on disk."""
    import pyarrow  # Slow to import, so not before it is needed.
    import pyarrow.parquet

    number = 0
    with contextlib.ExitStack() as stack:
        if copy:
            shutil.copyfileobj(file, file := stack.enter_context(tempfile.TemporaryFile()))
        try:
            source = pyarrow.parquet.ParquetFile(file, **_OPTIONS)
            _check_metadata(source, part)
            kinds = {field.name: field.type for field in source.schema_arrow}
            for batch in source.iter_batches(_BATCH, use_threads=False):
                for row in batch.to_pylist(maps_as_pydicts="strict"):
                    row = {name: without_padding(_plain(x, kinds[name]), kinds[name]) for name, x in row.items()}
                    yield (number := number + 1), row
        except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
            if "too deeply nested" in str(error).lower():
                raise part.error(1, TOO_DEEP) from error
            cause = f"the Parquet file cannot be read from here on. It may be damaged or cut off ({summarize(error)})"
            raise part.error(number + 1, cause) from error
        if number != source.metadata.num_rows:
            raise UserError(f"{part.name} is damaged: it holds {number} of its {source.metadata.num_rows} rows.")


def _check_metadata(source: Any, part: Part) -> None:
    """Refuses, without unpacking it, a group of rows that is too large for all of them to be within the limit."""
    names, first = source.schema_arrow.names, 1
    if len(set(names)) < len(names):
        raise UserError(f"{part.name}: the column {max(names, key=names.count)!r:.40} appears twice.")
    for group in map(source.metadata.row_group, range(source.metadata.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            # A character takes up to four bytes, and a number eight.
            if max(column.total_uncompressed_size // 8, column.num_values) > max(group.num_rows, 1) * MAX_CHARACTERS:
                raise part.error(first, TOO_LONG + (", or one after it is" if group.num_rows > 1 else ""))
        first += group.num_rows


def without_padding(value: Any, kind: Any) -> Any:
    """A value of the Arrow type `kind`, without the null fields of its structs.

    A struct has the keys of all rows, with nulls for those that this row never had. A message keeps its own, as they
    count as missing in any format. Nulls in lists, maps and JSON are the row's own, and stay.
    """
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [without_padding(x, kind.value_type) for x in value]
    if isinstance(value, dict) and hasattr(kind, "item_type"):
        return {key: without_padding(x, kind.item_type) for key, x in value.items()}
    if isinstance(value, dict) and hasattr(kind, "fields"):
        is_message = "content" in value and value.get("role") in ("system", "user", "assistant", "tool")
        kinds = {field.name: field.type for field in kind.fields}
        return {key: without_padding(x, kinds.get(key)) for key, x in value.items() if x is not None or is_message}
    return value


def arrow_records(rows: Any) -> Iterator[Any]:
    """Any iterable of rows. Those of a Hugging Face data set lose their padding."""
    schema = getattr(getattr(rows, "features", None), "arrow_schema", None)
    if schema is None:
        return iter(rows)
    kinds = {field.name: field.type for field in schema}
    return ({name: without_padding(x, kinds.get(name)) for name, x in row.items()} for row in rows.with_format(None))


def _plain(value: Any, kind: Any) -> Any:
    """A value of the Arrow type `kind` as JSON would give it."""
    if isinstance(value, str):
        return parse_json(value) if getattr(kind, "extension_name", None) == "arrow.json" else value
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_plain(x, kind.value_type) for x in value]
    if isinstance(value, dict) and hasattr(kind, "fields"):
        return {field.name: _plain(value[field.name], field.type) for field in kind.fields}
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
    return float(value) if isinstance(value, decimal.Decimal) else value
