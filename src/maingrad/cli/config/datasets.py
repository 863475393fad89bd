"""Translates other trainers' keys for the data: where it is, how it is rendered, and what is held out."""

import math
import os
import re
from collections.abc import Sequence
from typing import Literal

from maingrad.cli.config import dialects
from maingrad.cli.config.dialects import Dialect
from maingrad.cli.config.files import ConfigValue, read_config
from maingrad.cli.config.translation import FLAG, Translation
from maingrad.data.sources import FORMATS, is_hub_name
from maingrad.train.foreign_keys import NOT_ON

_DETECTED = "the records' fields tell their format"
_OWN_TEMPLATE = "chats are rendered by the tokenizer's own template. --chat_template gives another"
# For the keys that describe one data set, in Axolotl's and TRL's lists and in LLaMA-Factory's catalogue.
_FIELDS = {
    "field_messages columns.messages": ("dataset_messages_field", "messages conversations"),
    "field": ("dataset_text_field", "text"),
    "columns.prompt": ("dataset_prompt_field", "instruction prompt"),
    "columns.response": ("dataset_completion_field", "output response completion"),
}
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
    "preference data is for another kind of training": ("ranking", NOT_ON),
    "a data set is read whole, or up to --max_records": ("num_samples shards fraction", "1"),
}


def translate(keys: Translation, dialect: Dialect, evaluates: bool) -> bool:
    """Returns whether evaluation is still wanted."""
    _rendering(keys, dialect)
    keys.rename("dataset_train_split", "dataset_split", str)
    keys.rename("max_samples", "max_records", int)
    for key, name in (("datasets", "data"), ("test_datasets", "eval_data")):
        _listed(keys, key, name)
    folder = keys.take("dataset_dir", str)
    if folder is not None:
        keys.ignore("dataset_dir", "it says where dataset_info.json is")
    for key, name in (("dataset", "data"), ("eval_dataset", "eval_data")):
        _catalogued(keys, key, name, folder or "data")
    _paddleformers(keys, evaluates)
    _named(keys, evaluates)
    for key in keys.present("val_size val_set_size test_split_size"):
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
        loss = True if chats else False if pairs is False else "completions"
        for key, given in (("assistant_only_loss", chats), ("completion_only_loss", pairs)):
            if given is not None:
                keys.set(key, assistant_only_loss=loss)
        keys.default(dialect.whose, assistant_only_loss=loss)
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
    elif name == "tokenizer_default":
        keys.ignore(key, "that is what happens here")
    elif name == "jinja":
        keys.refuse(key, "save the template in a file, and give it as --chat_template")
    else:
        keys.differs(key, _OWN_TEMPLATE)


def _listed(keys: Translation, key: str, name: str) -> None:
    """Axolotl's and TRL's list of data sets."""
    if keys.has(key) and keys.settings.priority(name) == FLAG:
        keys.ignore(key, "a flag overrides it")
        return
    sources: list[str] = []
    for one in keys.open(key):
        keys.open(one)
        path, files = keys.take(f"{one}.path", str), keys.take(f"{one}.data_files", Sequence[str])
        if path is None:
            keys.refuse(one, "each data set needs a path")
        elif files and is_hub_name(path):
            keys.refuse(f"{one}.data_files", "a hub data set is read by its split. Download these files")
        elif files:
            sources += [os.path.join(path, file) if os.path.isdir(path) else file for file in files]
        else:
            sources += [_with_split(keys, path, f"{one}.split")]
        keys.rename(f"{one}.name", "dataset_config", str)
        keys.ignore_all({_DETECTED: "ds_type split"}, one)
        if str(keys.peek(f"{one}.type")).lower() == "alpaca":
            keys.differs(f"{one}.type", "Alpaca's records are rendered as chats, without its preamble")
        for template in keys.present("chat_template", one):
            _template(keys, template)
        _fields(keys, one)
    if sources:
        keys.set(key, **{name: sources})


def _catalogued(keys: Translation, key: str, name: str, folder: str) -> None:
    """LLaMA-Factory names data sets, which the folder's dataset_info.json describes."""
    if keys.has(key) and keys.settings.priority(name) == FLAG and keys.priority(key) != FLAG:
        keys.ignore(key, "a flag overrides it")
        return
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
        sources.append(_with_split(keys, hub or os.path.join(folder, file or ""), f"{one}.split"))
        keys.rename(f"{one}.subset", "dataset_config", str)
        keys.ignore_all({"the Hugging Face hub is read": "ms_hub_url om_hub_url"}, one)
        if keys.has("stage") and keys.is_one_of("stage", "pt"):
            keys.open(f"{one}.columns")
            keys.rename(f"{one}.columns.prompt", "dataset_text_field", str)
        _fields(keys, one)
    if sources:
        keys.set(key, **{name: sources})


def _with_split(keys: Translation, path: str, key: str) -> str:
    split = keys.take(key, str)
    if split and is_hub_name(path):
        return f"{path}:{split}"
    if split and split != "train" and not _split_path(path, split):
        keys.refuse(key, "a local data set is read whole, or up to --max_records")
    return (split and _split_path(path, split)) or path


def _fields(keys: Translation, one: str) -> None:
    for section in ("columns", "tags", "roles", "message_property_mappings"):
        keys.open(f"{one}.{section}")
    for names, (option, usual) in _FIELDS.items():
        for key in keys.present(names, one):
            keys.set_if(not keys.is_one_of(key, usual), key, _DETECTED, **{option: keys.take(key, str)})
    keys.refuse_unless_off(_LIMITS, one)


def _paddleformers(keys: Translation, evaluates: bool) -> None:
    if paths := keys.words("train_dataset_path"):
        keys.set("train_dataset_path", data=paths)
    if paths := keys.words("eval_dataset_path"):
        keys.set_if(evaluates, "eval_dataset_path", "evaluation is off", eval_data=paths)
    for key in keys.present("train_dataset_prob eval_dataset_prob"):
        if len(set(keys.words(key))) < 2:
            keys.ignore(key, "no data set is weighted")
        else:
            keys.differs(key, "data sets are joined, each sample once in an epoch")
    formats = ("train_dataset_type eval_dataset_type", "erniekit messages chatml alpaca sharegpt")
    keys.refuse_unless_off({"Paddle's tokenised files are not read. Name the records in --data": formats})


def _named(keys: Translation, evaluates: bool) -> None:
    """TRL names one data set, and a split of it for each use."""
    test = keys.take("dataset_test_split", str)
    if (name := keys.take("dataset_name", str)) is not None:
        train = _split_path(name, keys.settings.get("dataset_split", "train"))
        held = f"{name}:{test or 'test'}" if is_hub_name(name) else _split_path(name, test or "test")
        wanted = evaluates and held and FLAG not in map(keys.settings.priority, ("data", "eval_data"))
        keys.set("dataset_name", data=[train or name], **({"eval_data": [held]} if wanted else {}))
    if test is not None:
        keys.ignore("dataset_test_split", "it names the split in eval_data, if there is one")


def _paddlenlp(keys: Translation, evaluates: bool) -> bool:
    settings = keys.settings
    if (folder := keys.take("input_dir", str)) is not None:
        if len(folder.split()) > 1 and not os.path.exists(folder) and settings.priority("data") != FLAG:
            keys.refuse("input_dir", "data sets cannot be weighted. Name their files with --data")
        else:
            keys.set("input_dir", data=[folder])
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
