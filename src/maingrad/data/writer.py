"""Writes a data set's records to a file, so that they are read as those of any other file."""

import hashlib
import json
import sys
from typing import Any

_ROWS = 64


def write_records(dataset: Any, path: str) -> str:
    """Returns a name for the file, made of its contents' digest and its format's suffix."""
    library = sys.modules.get("datasets")
    is_table = isinstance(dataset, getattr(library, "Dataset", ()))
    # As JSON, a `Dataset` would keep the nulls that Arrow has added, and fail on a column of dates.
    arrow = is_table and dataset.format["type"] != "custom"
    with open(path, "w+b") as file:
        if arrow:
            import pyarrow

            tables = dataset.select_columns(list(dataset[0])).with_format("arrow")
            with pyarrow.ipc.new_stream(file, tables[:1].schema) as stream:
                for table in tables.iter(_ROWS):
                    stream.write(table)
        else:
            file.writelines(json.dumps(dict(dataset[at])).encode() + b"\n" for at in range(len(dataset)))
        file.seek(0)
        digest = hashlib.sha256()
        while block := file.read(1 << 20):
            digest.update(block)
    return f"records-{digest.hexdigest()[:32]}.{'arrow' if arrow else 'jsonl'}"
