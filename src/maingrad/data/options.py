"""How to read and prepare the data. This does not import torch, so the command line starts fast."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

from maingrad.errors import MaingradError
from maingrad.options import COUNT, check_options, option

RANKING = ("dpo", "kto")
"""The objectives whose records say which answers are better."""
_SEPARATORS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|"}
_FIELD_FORMATS = {
    "dataset_text_field": ("text",),
    "dataset_messages_field": ("messages", "sharegpt"),
    "dataset_prompt_field": ("prompt_completion", "alpaca", "src_tgt"),
    "dataset_completion_field": ("prompt_completion", "alpaca", "src_tgt"),
}
_PER_SOURCE = ("record_format", *_FIELD_FORMATS)
_OWN = re.compile(f"(.+):({'|'.join(_PER_SOURCE)})=(.+)", re.S)


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How files become samples, under TRL's and Hugging Face's names. Every field is also a flag."""

    # It says which records are wanted. Only `TrainingArguments` makes a field of it.
    objective = "sft"

    file_format: Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet"] = option(
        "auto", "the files' format; auto goes by their names and contents"
    )
    encoding: str | None = option(None, "the files' encoding, such as cp1252 or gbk (default: detected)")
    separator: str | None = option(None, "between a table's cells: a character, or tab (default: detected)")
    header_line: int | None = option(None, "the line of a table's column names (default: detected)", COUNT)
    column_names: Sequence[str] = option((), "names for the columns of a table that has no header")
    max_record_mb: int = option(16, "refuse a record that is larger than this", COUNT)
    max_records: int | None = option(None, "read only so many records of each file or hub data set", COUNT)
    dataset_config: str | None = option(
        None, "the configuration of a hub data set", aliases=("dataset_config_name",)
    )
    dataset_split: str = option("train", "the split of a hub data set, unless it is named as NAME:SPLIT")

    record_format: Literal[
        "auto", "trl", "text", "messages", "sharegpt", "alpaca", "prompt_completion", "src_tgt", "input_ids"
    ] = option("auto", "the records' format; auto goes by their fields, and trl too, with text before alpaca")
    dataset_text_field: str | None = option(None, "the field that holds a document's text")
    dataset_messages_field: str | None = option(None, "the field that holds a conversation")
    dataset_prompt_field: str | None = option(None, "the field that holds the prompt")
    dataset_completion_field: str | None = option(None, "the field that holds the answer")
    source_options: Sequence[str] = option(
        (),
        "the record format or a field's name for one file, folder or hub data set, as SOURCE:option=value",
        (
            f"SOURCE:option=value, for one of {', '.join(_PER_SOURCE)}",
            lambda text: bool(_OWN.fullmatch(text)),
        ),
    )

    chat_template: str | None = option(
        None,
        "a Jinja file, plain, chatml, own, or thinking: its own, set to reason (default: own, else plain)",
        aliases=("chat_template_path",),
        path=True,
    )
    apply_chat_template: bool | None = option(
        None, "render prompt and answer as a chat (default: Alpaca and src/tgt, but not prompt/completion)"
    )
    assistant_only_loss: bool | Literal["completions"] = option(
        True,
        "train on the answers only, not on the prompts; completions: only in prompt/completion records",
        aliases=("completion_only_loss",),
        synonyms={0: False, 1: True},
    )
    truncation_mode: Literal["keep_start", "keep_end", "drop", "error"] = option(
        "keep_start", "what becomes of a conversation longer than max_length; text is cut into windows"
    )
    packing: bool = option(False, "fill each sample with several documents, which do not see each other")

    dataset_num_proc: int | None = option(
        None,
        "processes that tokenise (default: one for each core, up to 16)",
        COUNT,
        aliases=("preprocessing_num_workers",),
    )
    data_cache_dir: str | None = option(
        None, "where tokens are kept (default: ~/.cache/maingrad/data)", path=True
    )
    overwrite_cache: bool = option(False, "tokenise again, even if the cache holds these files")

    def __post_init__(self) -> None:
        # Also accepted: a data frame's columns, a `datasets.Split`, and None for a flag that was not given.
        if isinstance(self.column_names, Iterable) and not isinstance(self.column_names, str):
            object.__setattr__(self, "column_names", tuple(self.column_names))
        if self.dataset_split is not None:
            object.__setattr__(self, "dataset_split", str(self.dataset_split))
        for name in ("assistant_only_loss", "packing", "overwrite_cache"):
            if getattr(self, name) is None:
                object.__setattr__(self, name, False)
        check_options(self)
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
            except LookupError:
                raise MaingradError(
                    f"encoding {self.encoding!r} is unknown. Examples: utf-8, cp1252, gbk, shift_jis"
                ) from None
        if self.separator is not None:
            separator = _SEPARATORS.get(self.separator.lower(), self.separator)
            if len(separator) != 1 or separator in '"\r\n':
                raise MaingradError(f"separator must be one character, or tab, not {self.separator!r}")
            object.__setattr__(self, "separator", separator)
        if self.column_names and self.header_line is not None:
            raise MaingradError("column_names is for a table without a header: leave header_line out")
        for name, formats in _FIELD_FORMATS.items():
            if getattr(self, name) and not self.detects and self.record_format not in formats:
                raise MaingradError(
                    f"record_format={self.record_format} has no use for {name}: leave one out"
                )

    @property
    def detects(self) -> bool:
        return self.record_format in ("auto", "trl")

    def by_source(self) -> dict[str, dict[str, str]]:
        found: dict[str, dict[str, str]] = {}
        for match in filter(None, map(_OWN.fullmatch, self.source_options)):
            found.setdefault(match[1], {})[match[2]] = match[3]
        return found

    def of_source(self, name: str) -> "DataOptions":
        """With the `source_options` of this file, or of a folder that holds it."""
        values = {one.name: getattr(self, one.name) for one in fields(DataOptions)}
        for source, own in self.by_source().items():
            if Path(name).is_relative_to(Path(source.removeprefix("hf://datasets/")).expanduser()):
                values |= own
        return DataOptions(**values)
