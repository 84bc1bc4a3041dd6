"""Finds the files that a path names, and gives each to the reader of its format."""

import codecs
import contextlib
import glob
import gzip
import io
import os
import zlib
from collections.abc import Mapping
from typing import Any

from jaxrl_lm import files
from jaxrl_lm.data._csv import read_csv
from jaxrl_lm.data._json import read_json, read_json_lines
from jaxrl_lm.data._parquet import read_parquet
from jaxrl_lm.data._parts import BLANK, Part, Records
from jaxrl_lm.errors import UserError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip file or a spreadsheet",
    b"\x28\xb5\x2f\xfd": "a Zstandard file",
    b"\xfd7zXZ": "an xz file",
    b"BZh9": "a bzip2 file",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"version https://git-lfs": "a Git LFS pointer, not the data",
}
_AS_SURROGATE = "jaxrl_lm.surrogate"
codecs.register_error(_AS_SURROGATE, lambda error: ("\udc80", error.end))


def find_files(path: str) -> list[str]:
    """`path` itself, or else the files that it matches as a glob, sorted by name."""
    if files.is_remote(path):
        if not (found := [path] if glob.escape(path) == path else files.glob_files(path)):
            raise UserError(f"No data file matches {path}.")
        return found
    full = os.path.expanduser(path)
    if os.path.isdir(full):
        raise UserError(f"{path} is a folder. Name its files with a glob, such as '{os.path.join(path, '*.jsonl')}'.")
    if os.path.exists(full) or glob.escape(path) == path:
        return [path]
    if not (found := sorted({x for x in glob.glob(full, recursive=True) if not os.path.isdir(x)})):
        raise UserError(f"No data file matches {path}.")
    return found


def read_file(part: Part, columns: Mapping[str, str]) -> Records:
    """The records of the file `part.name`, which may be a pipe. Only CSV needs `columns`, to find its header."""
    try:
        with contextlib.ExitStack() as stack:
            file: Any = stack.enter_context(_open(part.name))
            if zipped := file.peek().startswith(b"\x1f\x8b"):
                file = stack.enter_context(io.BufferedReader(gzip.GzipFile(fileobj=file)))
            if file.peek().startswith(b"PAR1"):
                yield from read_parquet(file, part, copy=zipped or not file.seekable())
            else:
                yield from _read_text(file, part, columns)
    except FileNotFoundError as error:
        raise UserError(f"The data file {part.name} does not exist.") from error
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise UserError(f"{part.name} is a gzip file that is damaged or cut off ({error}).") from error
    except OSError as error:
        raise UserError(f"The data file {part.name} cannot be read: {error.strerror or error}.") from error


def _open(name: str) -> io.BufferedReader:
    return files.open_binary(name)


def _read_text(file: io.BufferedReader, part: Part, columns: Mapping[str, str]) -> Records:
    start, suffix = file.peek(), os.path.splitext(part.name.lower().removesuffix(".gz"))[1]
    for magic, kind in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise UserError(f"{part.name} is {kind}. Data must be JSON Lines, JSON, CSV, TSV or Parquet.")
    # These formats start with an ASCII character, so without a mark the zero bytes give UTF-16 away.
    unmarked = {0: "utf-16-be", 1: "utf-16-le"}.get(start.find(0), "utf-8")
    encoding = next((name for mark, name in _MARKS if start.startswith(mark)), unmarked)
    first = start.decode(encoding, "ignore").lstrip(BLANK)[:1]
    if suffix == ".parquet" and start:
        raise UserError(f"{part.name} does not begin as a Parquet file does. It is damaged, or has the wrong suffix.")
    is_table = suffix in (".csv", ".tsv") or (suffix not in (".json", ".jsonl", ".ndjson") and first not in "[{")
    with io.TextIOWrapper(file, encoding, _AS_SURROGATE, newline="" if is_table else None) as text:
        if is_table:
            yield from read_csv(text, part, columns, "\t" if suffix == ".tsv" else ",")
        else:
            yield from (read_json if first == "[" or suffix == ".json" else read_json_lines)(text, part)
