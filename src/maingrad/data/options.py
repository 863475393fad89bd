"""How to read and prepare the data. It imports no torch, so the command line can read it."""

import codecs
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

from maingrad.errors import MaingradError

_SEPARATORS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|"}


def _option(default: Any, help: str, *, least: int | None = None, aliases: tuple[str, ...] = ()) -> Any:
    return field(default=default, metadata={"help": help, "least": least, "aliases": aliases})


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How files become samples, under TRL's and Hugging Face's names. Every field is also a flag."""

    file_format: Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet"] = _option(
        "auto", "the files' format; auto goes by their names and contents"
    )
    encoding: str | None = _option(None, "the files' encoding, such as cp1252 or gbk (default: found)")
    separator: str | None = _option(None, "between a table's cells: a character, or tab (default: found)")
    header_line: int | None = _option(None, "the line of a table's column names (default: found)", least=1)
    column_names: Sequence[str] = _option((), "names for the columns of a table that has no header")
    max_record_mb: int = _option(16, "refuse a record that is larger than this", least=1)
    dataset_config: str | None = _option(
        None, "the configuration of a hub data set", aliases=("dataset_config_name",)
    )
    dataset_split: str = _option("train", "the split of a hub data set, unless it is named as NAME:SPLIT")

    record_format: Literal[
        "auto", "text", "messages", "sharegpt", "alpaca", "prompt_completion", "src_tgt", "input_ids"
    ] = _option("auto", "the records' format; auto goes by their fields")
    dataset_text_field: str | None = _option(None, "the field that holds a document's text")
    dataset_messages_field: str | None = _option(None, "the field that holds a conversation")
    dataset_prompt_field: str | None = _option(None, "the field that holds the prompt")
    dataset_completion_field: str | None = _option(None, "the field that holds the answer")

    chat_template: str | None = _option(
        None,
        "a Jinja file, or plain (default: the tokenizer's, else plain)",
        aliases=("chat_template_path",),
    )
    apply_chat_template: bool | None = _option(
        None, "render prompt and answer as a chat (default: Alpaca and src/tgt, but not prompt/completion)"
    )
    assistant_only_loss: bool = _option(
        True, "train on the answers only, not on the prompts", aliases=("completion_only_loss",)
    )
    truncation_mode: Literal["keep_start", "keep_end", "drop", "error"] = _option(
        "keep_start", "what becomes of a conversation longer than max_length; text is cut into windows"
    )
    packing: bool = _option(False, "fill each sample with several documents, which do not see each other")

    dataset_num_proc: int | None = _option(
        None,
        "processes that tokenise (default: one for each core, up to 16)",
        least=1,
        aliases=("preprocessing_num_workers",),
    )
    data_cache_dir: str | None = _option(None, "where tokens are kept (default: ~/.cache/maingrad/data)")
    overwrite_cache: bool = _option(False, "tokenise again, even if the cache holds these files")

    def __post_init__(self) -> None:
        hints = get_type_hints(DataOptions)
        for option in fields(DataOptions):
            name, value, least = option.name, getattr(self, option.name), option.metadata["least"]
            if get_origin(hints[name]) is Literal and value not in get_args(hints[name]):
                raise MaingradError(f"{name} must be {' or '.join(get_args(hints[name]))}, not {value!r}")
            if least is not None and value is not None and not (isinstance(value, int) and value >= least):
                raise MaingradError(f"{name} must be a whole number of at least {least}, not {value!r}")
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except LookupError:
                raise MaingradError(
                    f"encoding {self.encoding!r} is unknown. Examples: utf-8, cp1252, gbk, shift_jis"
                ) from None
        if self.separator is not None:
            separator = _SEPARATORS.get(self.separator.lower(), self.separator)
            if len(separator) != 1 or separator in '"\r\n':
                raise MaingradError(f"separator must be one character, or tab, not {self.separator!r}")
            object.__setattr__(self, "separator", separator)
        names = self.column_names
        object.__setattr__(self, "column_names", (names,) if isinstance(names, str) else tuple(names))
        if self.column_names and self.header_line is not None:
            raise MaingradError("column_names is for a table without a header: leave header_line out")
        self._check_fields()
        # A shell leaves the `~` in `--flag=~/path`.
        for name in ("chat_template", "data_cache_dir"):
            if (path := getattr(self, name)) is not None:
                object.__setattr__(self, name, os.path.expanduser(path))

    def _check_fields(self) -> None:
        uses = {
            "dataset_text_field": ("text",),
            "dataset_messages_field": ("messages", "sharegpt"),
            "dataset_prompt_field": ("prompt_completion", "alpaca", "src_tgt"),
            "dataset_completion_field": ("prompt_completion", "alpaca", "src_tgt"),
        }
        for name, formats in uses.items():
            if getattr(self, name) and self.record_format not in ("auto", *formats):
                raise MaingradError(
                    f"record_format={self.record_format} has no use for {name}: leave one out"
                )
