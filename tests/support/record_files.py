"""Records, written in each format that holds nested values."""

import csv
import json

import pyarrow
import pyarrow.parquet


def write_table(path, records):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, {name: None for record in records for name in record})
        writer.writeheader()
        for record in records:
            writer.writerow(
                {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in record.items()}
            )


WRITERS = {
    "jsonl": lambda path, records: path.write_text("".join(json.dumps(one) + "\n" for one in records)),
    "csv": write_table,
    "parquet": lambda path, records: pyarrow.parquet.write_table(
        pyarrow.Table.from_struct_array(pyarrow.array(records)), path
    ),
}
