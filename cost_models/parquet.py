"""Parquet files with checksums and a versioned JSON header.

pyarrow is imported late, because the controller only receives cost tables and does not need it.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa


def write_parquet(
    path: Path, key: bytes, version: int, header: Mapping[str, Any], columns: Mapping[str, Any]
) -> None:
    """Writes the file atomically, so that no reader sees a partial file. The header goes into the
    schema's metadata, under `key`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table(columns, metadata={key: json.dumps({"version": version, **header})})
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    pq.write_table(table, partial, write_page_checksum=True)
    partial.replace(path)


def read_parquet(
    path: Path, key: bytes, version: int, error: type[Exception]
) -> tuple["pa.Table", dict[str, Any]]:
    """Returns the columns and the header. Raises `error` for a file of another version."""
    import pyarrow.parquet as pq

    stored = pq.ParquetFile(path, page_checksum_verification=True).read()
    header = json.loads(stored.schema.metadata[key])
    if header["version"] != version:
        raise error(
            f"{path} has format version {header['version']}, "
            f"and this release reads version {version}"
        )
    return stored, header
