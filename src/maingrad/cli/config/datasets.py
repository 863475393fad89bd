"""Translates other trainers' keys for the data: where it is, how it is rendered, and what is held out."""

import math
import os
import re
from collections.abc import Sequence
from typing import Literal

from maingrad.cli.config import dialects, mixtures
from maingrad.cli.config.dialects import Dialect
from maingrad.cli.config.files import ConfigValue, read_config
from maingrad.cli.config.translation import FLAG, Translation
from maingrad.data.options import RANKING
from maingrad.data.sources import FORMATS, is_hub_name
from maingrad.train.foreign_keys import NOT_ON

# For the keys that describe one data set, in Axolotl's and TRL's lists and in LLaMA-Factory's catalogue.
_FIELDS = {
    "field_messages columns.messages": "dataset_messages_field",
    "field": "dataset_text_field",
    "columns.prompt": "dataset_prompt_field",
    "columns.response": "dataset_completion_field",
}
_NO_MARKERS = ("default", "empty", "alpaca", "vicuna")
_LIMITS = {
    "of the prompt styles, chat_template, alpaca and completion are read": (
        "type",
        "chat_template completion",
    ),
    "of the formats, alpaca, sharegpt and openai are read": ("formatting", "alpaca sharegpt openai"),
    "only these fields' usual names are read. Rename the field in the data": (
        """message_property_mappings.role message_property_mappings.content message_field_role field_tools
        message_field_content field_system columns.query columns.history columns.system columns.tools
        tags.role_tag tags.content_tag""",
        "role from content value tools system input history",
    ),
    "only the roles' usual names are read. Rename them in the data": (
        """roles.user roles.assistant roles.system roles.tool tags.user_tag tags.assistant_tag tags.system_tag
        tags.observation_tag tags.function_tag""",
        "user human assistant gpt model system tool observation function_call",
    ),
    "the assistant's turns are trained on, each through its end": (
        "roles_to_train train_on_eos train_on_eot",
        "assistant gpt model turn",
    ),
    "the better answer is read from chosen. Rename the field in the data": ("columns.chosen", "chosen"),
    "the worse answer is read from rejected. Rename the field in the data": ("columns.rejected", "rejected"),
    "it is read from label or kto_tag. Rename the field in the data": ("columns.kto_tag", "label kto_tag"),
    "preference data needs stage: dpo, or --objective dpo": ("ranking", NOT_ON),
    "a data set is read whole, or up to --max_records": ("num_samples shards", "1"),
}


def translate(keys: Translation, dialect: Dialect, evaluates: bool) -> bool:
    """Returns whether evaluation is still wanted."""
    _rendering(keys, dialect)
    keys.rename("dataset_train_split", "dataset_split", str)
    keys.rename("max_samples", "max_records", int)
    for key, name in (("datasets", "data"), ("test_datasets", "eval_data")):
        _listed(keys, key, name)
    if keys.open("dataset_mixture"):
        _listed(keys, "dataset_mixture.datasets", "data")
        keys.ignore_all({"samples are shuffled by --seed": "seed"}, "dataset_mixture")
    folder = keys.take("dataset_dir", str)
    if folder is not None:
        keys.ignore("dataset_dir", "it says where dataset_info.json is")
    for key, name in (("dataset", "data"), ("eval_dataset", "eval_data")):
        _catalogued(keys, key, name, folder or "data")
    _paddleformers(keys, evaluates)
    mixtures.interleaved(keys)
    mixtures.blended(keys)
    _named(keys, dialect, evaluates)
    for key in keys.present("val_size val_set_size test_split_size dataset_mixture.test_split_size"):
        if (size := keys.take(key, float)) < 1:
            keys.set_if(size, key, eval_fraction=size)
        elif size < math.inf:
            keys.set(key, eval_fraction=0.99, max_eval_samples=int(size))
        else:
            keys.refuse(key, "it takes a share or a count")
    if (percent := keys.take(key := "validation_split_percentage", float)) is not None:
        needed = evaluates and not keys.settings.get("eval_data")
        keys.set_if(needed, key, "nothing need be held out", eval_fraction=percent / 100)
    return _paddlenlp(keys, evaluates)


def _rendering(keys: Translation, dialect: Dialect) -> None:
    for key in keys.present("train_on_prompt train_on_inputs"):
        keys.set(key, assistant_only_loss=not keys.take(key, bool))
    if dialect is dialects.TRL:
        chats, pairs = (keys.take(f"{name}_only_loss", bool) for name in ("assistant", "completion"))
        answers = chats or keys.settings.get("objective", "sft") != "sft"
        loss = True if answers else False if pairs is False else "completions"
        for key, given in (("assistant_only_loss", chats), ("completion_only_loss", pairs)):
            if given is not None:
                keys.set(key, assistant_only_loss=loss)
        keys.default(dialect.whose, assistant_only_loss=loss, record_format="trl")
        if (field := keys.take("dataset_text_field", str)) is not None:
            keys.set_if(
                field != "text", "dataset_text_field", "it is the usual one", dataset_text_field=field
            )
    for key in keys.present("template chat_template"):
        _template(keys, key)
    if keys.take("enable_thinking", bool) is not None:
        keys.differs("enable_thinking", "reasoning is trained on where the data has it")
    keys.rename("excess_length_strategy", "truncation_mode", Literal["drop"])
    keys.open(section := "dataset_kwargs")
    keys.refuse_unless_off(
        {
            "records with input_ids are taken as they are. Leave it out": ("skip_prepare_dataset", "false"),
            "a document gets its start and end tokens once": (
                "add_special_tokens append_concat_token",
                "false",
            ),
        },
        section,
    )


def _template(keys: Translation, key: str) -> None:
    name = keys.take(key, str)
    if name == "chatml" or os.path.isfile(name):
        keys.set(key, chat_template=name)
    elif name == "jinja":
        keys.refuse(key, "save the template in a file, and give it as --chat_template")
    elif name == "tokenizer_default_fallback_chatml" or name in _NO_MARKERS or _pretrains(keys):
        keys.differs(key, "chats are rendered by the tokenizer's own template, or else by `plain`")
    else:
        keys.set(key, chat_template="own")


def _pretrains(keys: Translation) -> bool:
    return keys.has("stage") and keys.is_one_of("stage", "pt")


def _listed(keys: Translation, key: str, name: str) -> None:
    """Axolotl's and TRL's list of data sets."""
    if keys.has(key) and keys.settings.priority(name) == FLAG:
        keys.ignore(key, "a flag overrides it")
    sources: list[str] = []
    shares = []
    for one in keys.open(key):
        keys.open(one)
        path = keys.take(f"{one}.path", str) or keys.take(f"{one}.id", str)
        files = keys.take(f"{one}.data_files", Sequence[str]) or []
        if path is None:
            keys.refuse(one, "each data set needs a path")
            continue
        if files and is_hub_name(path):
            keys.refuse(f"{one}.data_files", "a hub data set is read by its split. Download these files")
        own = [os.path.join(path, file) if os.path.isdir(path) else file for file in files]
        sources += (
            own := own or [_source(keys, path, one, "config" if keys.has(f"{one}.config") else "name")]
        )
        shares.append(mixtures.share(keys, one))
        if isinstance(keys.peek(f"{one}.columns"), list):
            keys.differs(f"{one}.columns", "a record's fields are recognised among all its columns")
        keys.ignore_all({"the files are named, and tell their format": "ds_type split"}, one)
        form = {"alpaca": "alpaca", "completion": "text"}.get(str(keys.peek(f"{one}.type")).lower())
        if form == "alpaca":
            keys.differs(f"{one}.type", "Alpaca's records are rendered as chats, without its preamble")
        for template in keys.present("chat_template", one):
            _template(keys, template)
        _fields(keys, one, own, form)
    if sources:
        keys.set(key, **{name: sources}, **mixtures.weights(keys, key, shares, name == "data", len(sources)))


def _catalogued(keys: Translation, key: str, name: str, folder: str) -> None:
    """LLaMA-Factory names data sets, which the folder's dataset_info.json describes."""
    if keys.has(key) and keys.settings.priority(name) == FLAG and keys.priority(key) != FLAG:
        keys.ignore(key, "a flag overrides it")
    path, sources = os.path.join(folder, "dataset_info.json"), []
    names = keys.words(key)
    catalogue = read_config(path, []) if names and os.path.exists(path) else {}
    for one in names:
        if one not in catalogue:
            if not os.path.exists(one) and not is_hub_name(one):
                keys.refuse(key, f"{one} is no file, and {path} does not list it. Give --{name}")
            sources.append(one)
            continue
        keys.open(one, ConfigValue(catalogue[one], path))
        file, hub = keys.take(f"{one}.file_name", str), keys.take(f"{one}.hf_hub_url", str)
        if not (file or hub):
            keys.refuse(key, f"{path} gives {one} no file_name and no hf_hub_url")
        sources.append(_source(keys, hub or os.path.join(folder, file or ""), one, "subset"))
        keys.ignore_all({"the Hugging Face hub is read": "ms_hub_url om_hub_url"}, one)
        alpaca = keys.peek(f"{one}.formatting") in (None, "alpaca") and keys.peek(f"{one}.columns")
        _fields(keys, one, sources[-1:], ("text" if _pretrains(keys) else "alpaca") if alpaca else None)
    if sources:
        keys.set(key, **{name: sources})


def _source(keys: Translation, path: str, one: str, config: str) -> str:
    """`config` is the key that names a hub data set's configuration."""
    if is_hub_name(path):
        marks = {"@": "revision", "#": config, ":": "split"}
        parts = ((mark, keys.take(f"{one}.{name}", str)) for mark, name in marks.items())
        return path + "".join(mark + part for mark, part in parts if part)
    split = keys.take(f"{one}.split", str)
    if split and split != "train" and not _split_path(path, split):
        keys.refuse(f"{one}.split", "a local data set is read whole, or up to --max_records")
    return (split and _split_path(path, split)) or path


def _fields(keys: Translation, one: str, sources: list[str], form: str | None) -> None:
    """What a data set says about its records holds for its own sources alone."""
    for section in ("columns", "tags", "roles", "message_property_mappings"):
        keys.open(f"{one}.{section}")
    own = {"record_format": form} if form else {}
    for names, option in _FIELDS.items():
        for key in keys.present(names, one):
            own["dataset_text_field" if form == "text" else option] = keys.take(key, str)
    keys.add(one, "source_options", [f"{at}:{name}={value}" for at in sources for name, value in own.items()])
    if keys.settings.get("objective") in RANKING:
        keys.ignore_all({"the records' fields show it": "ranking"}, one)
    keys.refuse_unless_off(_LIMITS, one)


def _paddleformers(keys: Translation, evaluates: bool) -> None:
    if paths := keys.words("train_dataset_path"):
        keys.set("train_dataset_path", data=paths)
    if paths := keys.words("eval_dataset_path"):
        keys.set_if(evaluates, "eval_dataset_path", "evaluation is off", eval_data=paths)
    formats = ("train_dataset_type eval_dataset_type", "erniekit messages chatml alpaca sharegpt")
    keys.refuse_unless_off(
        {"Paddle's tokenised files for fine-tuning are not read. Name the records in --data": formats}
    )


def _named(keys: Translation, dialect: Dialect, evaluates: bool) -> None:
    """TRL names one data set, and a split of it for each use."""
    settings, test = keys.settings, keys.take("dataset_test_split", str)
    name = keys.take("dataset_name", str)
    if name is not None:
        keys.set("dataset_name", data=[_split_path(name, settings.get("dataset_split", "train")) or name])
    if settings.priority("data") == FLAG:
        name = settings.values["data"][0] if dialect is dialects.TRL or test else None
    if name and evaluates and not (settings.get("eval_data") or settings.get("eval_fraction")):
        held = f"{name}:{test or 'test'}" if is_hub_name(name) else _split_path(name, test or "test")
        if held:
            keys.default(f"the {test or 'test'} split", eval_data=[held])
    if test is not None:
        keys.ignore("dataset_test_split", "it names the split in eval_data, if there is one")


def _paddlenlp(keys: Translation, evaluates: bool) -> bool:
    settings = keys.settings
    if (folder := keys.take("dataset_name_or_path", str)) is not None:
        train, dev = (_split_path(folder, name) for name in ("train", "dev"))
        held_out = {"eval_data": [dev]} if dev and evaluates else {}
        keys.set("dataset_name_or_path", data=[train or folder], **held_out)
    if (split := keys.take("split", str)) is not None:
        shares = [float(share) for share in re.findall(r"\d*\.?\d+", split)]
        if len(shares) < 2 or not shares[0]:
            keys.refuse("split", "it takes the shares for training, evaluation and testing, as in 949,50,1")
        else:
            evaluates = evaluates and shares[1] > 0
            keys.set_if(evaluates, "split", "evaluation is off", eval_fraction=shares[1] / sum(shares))
    if (limit := keys.take("src_length", int)) is not None:
        if limit >= settings.get("max_length", math.inf):
            keys.ignore("src_length", "max_length cuts first")
        else:
            keys.refuse("src_length", "a prompt has no separate limit. Raise it to max_length, or remove it")
    return evaluates


def _split_path(folder: str, name: str) -> str | None:
    """A data set's folder holds a file or a folder for each split."""
    paths = (os.path.join(folder, name + ending) for ending in (".json", *FORMATS, ""))
    return next(filter(os.path.exists, paths), None)
