"""Reads `hf:NAME[:CONFIG][@SPLIT][#REVISION]` and `tfds:NAME[@SPLIT]`. Code that came with a data set is never run."""

import contextlib
import importlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from jaxrl_lm.data._parquet import arrow_records
from jaxrl_lm.data._parts import Part, Records
from jaxrl_lm.errors import UserError, import_extra, summarize
from jaxrl_lm.files import as_path, check_bucket, is_remote
from jaxrl_lm.models import dataset_revision, retry_hub_request

# A colon before anything but a version makes a community data set, whose code would be fetched and run.
_TFDS_NAME = re.compile(r"\w+(/[\w.\-]+)?(:[\d.*]+)?")


def _read_hf(spec: str, part: Part) -> Records:
    datasets = import_extra("datasets")
    spec, _, revision = (spec, "", "") if os.path.exists(spec) else spec.partition("#")
    name, split = _name_and_split(spec, part)
    name, _, config = (name, "", "") if os.path.exists(name) else name.partition(":")
    if revision and os.path.exists(name):
        raise UserError(f"{part.name} is a folder, which has no revisions. Remove #{revision}.")
    with _explained(part):
        if any(Path(name, file).is_file() for file in ("state.json", "dataset_dict.json")):
            rows = datasets.load_from_disk(name)
            if isinstance(rows, dict):
                rows = rows[_known_split(split or "train", list(rows), part)]
            elif split:
                raise UserError(f"{part.name} has no splits. Remove @{split}.")
        else:
            commit = None if os.path.exists(name) else dataset_revision(name, revision or None)
            options = {"split": split or "train", "revision": commit}
            rows = retry_hub_request(lambda: datasets.load_dataset(name, config or None, **options), part.name)
        yield from enumerate(arrow_records(rows), 1)


def _read_tfds(spec: str, part: Part) -> Records:
    import grain

    for place in (os.environ.get("TFDS_DATA_DIR", ""), spec.partition("@")[0]):
        if is_remote(place):
            check_bucket(as_path(place))  # Connects with this machine's account, before the probe is switched off.
    with _without_metadata_probe():
        tfds, _ = map(import_extra, ("tensorflow_datasets", "importlib_resources"))
    name, split = _name_and_split(spec, part)
    with _explained(part):
        # TFDS prints its progress, and standard output is for results.
        with contextlib.redirect_stdout(sys.stderr), _without_metadata_probe(), _without_foreign_features(tfds, part):
            builder = _tfds_builder(tfds, name, part)
            source = builder.as_data_source(split=split or _known_split("train", list(builder.info.splits), part))
        rows = grain.MapDataset.source(source).map(lambda row: _plain(row, builder.info.features, tfds))
        yield from enumerate(rows.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)), 1)


def _tfds_builder(tfds: Any, name: str, part: Part) -> Any:
    if Path(name, "dataset_info.json").is_file():
        return tfds.builder_from_directory(name)
    if not _TFDS_NAME.fullmatch(name):
        raise UserError(f"{part.name} is neither a folder with dataset_info.json, nor a name like tfds:gsm8k:1.0.0.")
    for group in (
        "text",
        "question_answering",
        "summarization",
    ):  # Without TensorFlow, these do not register themselves.
        importlib.import_module(f"tensorflow_datasets.{group}")
    builder = tfds.builder(name, try_gcs=False)
    if not builder.is_prepared():
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(download_config=config, file_format="array_record")
    return builder


def _plain(value: Any, feature: Any, tfds: Any) -> Any:
    """An example as JSON would give it. TFDS gives text as bytes, and a list of objects as an object of lists."""
    if isinstance(value, dict):
        if not isinstance(feature, tfds.features.Sequence):
            return {key: _plain(x, feature[key], tfds) for key, x in value.items()}
        lists = [_plain(x, feature[key], tfds) for key, x in value.items()]
        if not all(isinstance(x, list) for x in lists):
            return dict(zip(value, lists, strict=True))
        return [dict(zip(value, item, strict=True)) for item in zip(*lists, strict=True)]
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(x, feature, tfds) for x in value]
    with contextlib.suppress(UnicodeDecodeError):
        return value.decode() if isinstance(value, bytes) else value
    return value


@contextlib.contextmanager
def _without_metadata_probe() -> Iterator[None]:
    """TFDS may look into its public buckets. The switch must not outlast that: a VM's own account needs the probe."""
    from google.auth.compute_engine import _metadata  # It reads the variable once, on import.

    with (
        mock.patch.dict(os.environ, NO_GCE_CHECK="true"),
        mock.patch.object(_metadata, "_NO_GCE_CHECK", True, create=True),
    ):
        yield


@contextlib.contextmanager
def _without_foreign_features(tfds: Any, part: Part) -> Iterator[None]:
    """TFDS imports whatever module a data set's features.json names. That may be a file which came with it."""
    find = tfds.features.FeatureConnector.cls_from_name

    def checked(name: str) -> Any:
        if not name.startswith("tensorflow_datasets.core.features.") and name.rpartition(".")[0] not in sys.modules:
            raise UserError(f"{part.name} needs the code of {name:.80}, and a data set's own code is never run.")
        return find(name)

    with mock.patch.object(tfds.features.FeatureConnector, "cls_from_name", staticmethod(checked)):
        yield


def _name_and_split(spec: str, part: Part) -> tuple[str, str]:
    name, _, split = (spec, "", "") if os.path.exists(spec) or "@" not in spec else spec.rpartition("@")
    if not name:
        raise UserError(f"{part.name} needs the name or folder of a data set after the colon.")
    return os.path.expanduser(name), split


def _known_split(split: str, known: list[str], part: Part) -> str:
    if split not in known:
        raise UserError(f"{part.name} has no split {split}. End the name with one of: @{', @'.join(known)}.")
    return split


@contextlib.contextmanager
def _explained(part: Part) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # These libraries, and the network under them, may raise anything.
        cause = f" {summarize(error.__cause__)}" if error.__cause__ else ""
        raise UserError(f"{part.name} cannot be loaded. {summarize(error)}{cause}") from error


CATALOGUES = {"hf": _read_hf, "tfds": _read_tfds}
