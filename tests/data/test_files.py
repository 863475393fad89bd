"""Files as people save them give the clean file's records; broken ones are named."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maingrad import MaingradError
from maingrad.data import DataOptions, check_sources, decoding, read_records

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
TEXTS = [
    "one\u2028two\u0085three",
    "two\nlines, and\ta tab; too\n\n",
    "null",
    "NA",
    "007",
    ' {{name}} [b]"quoted"[/b] ',
    "naïve 語 🙂",
]
ROWS = [{"prompt": text, "completion": f"answer {at}"} for at, text in enumerate(TEXTS)]


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [record.fields for record in read_records(tmp_path / name, DataOptions(**options))]

    return read


def table(rows=ROWS, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


FILES = {
    "a.JSONL": "\n" + "\n  \n".join(json.dumps(row, ensure_ascii=False) for row in ROWS),
    "a.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "a.csv": table(),
    "a.tsv": table(delimiter="\t"),
}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_every_record_survives_however_the_file_was_saved(read, encoding, newline):
    for name, text in FILES.items():
        assert read(name, text.replace("\n", newline).encode(encoding)) == ROWS, name
    text = "  naïve\u2028語, and more\n\n\nend\f\n"
    assert read("a.txt", text.replace("\n", newline).encode(encoding)) == [{"text": text}]


zstd = SimpleNamespace(compress=lambda data: pyarrow.compress(data, "zstd", asbytes=True))


@pytest.mark.parametrize(
    ("suffix", "module"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma), (".zst", zstd), ("", gzip)]
)
def test_compressed_files(read, suffix, module):
    for name, text in FILES.items():
        assert read(name + suffix, module.compress(text.encode())) == ROWS
    with pytest.raises(MaingradError, match="damaged or cut short"):
        read("a.csv" + suffix, module.compress(FILES["a.csv"].encode())[:-12])


def test_every_frame_of_a_zstd_file_is_read(read):
    skippable = b"\x50\x2a\x4d\x18\x04\0\0\0size"
    frames = [skippable + zstd.compress(json.dumps(row).encode() + b"\n") for row in ROWS]
    assert read("a.jsonl.zst", b"".join(frames)) == ROWS


LEGACY = {
    "cp1252": "Où est le café? “Zürich” costs 5 € – naïve, isn’t it",  # noqa: RUF001
    "cp1250": "učenici čitaju",
    "iso8859-7": "Άλλη",
    "cp1251": "Вчера мы долго гуляли по городу и говорили про то, что будет дальше и как нам теперь жить",
    "gbk": "我们今天在学校里学习了很多新的知识,大家都觉得这个问题可以用不同的方法来解决",
    "cp932": "きょうは天気がとてもよかったので、ともだちと公園へ行ってサッカーをしました",
    "cp949": "오늘은 날씨가 아주 좋아서 친구와 함께 공원에 가서 오랫동안 이야기를 했습니다",
}


@pytest.mark.parametrize("encoding", LEGACY)
def test_a_legacy_encoding_is_detected_and_reported(read, caplog, encoding):
    text = LEGACY[encoding]
    assert read("a.csv", table([{"text": text}]).encode(encoding)) == [{"text": text}]
    word = re.search(r"a\.csv: read as \S+, as in '(.+)' \(--encoding", caplog.text)[1]
    assert word in text and not word.isascii()


@pytest.mark.parametrize("encoding", ["utf-8", "cp1251", "cp932"])
def test_the_first_accent_may_follow_megabytes_of_ascii(read, encoding):
    rows = [{"text": "x\n" * 500}] * 2000 + [{"text": LEGACY.get(encoding, "naïve")}]
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    assert read("a.jsonl", lines.encode(encoding)) == rows


def test_utf8_is_read_without_a_note(read, caplog):
    text = '<meta charset="iso-8859-1"> café +AOk- ~{<:~}'
    assert read("a.txt", text) == [{"text": text}] and caplog.text == ""


def test_one_stray_byte_in_utf8_is_refused_and_not_taken_for_a_code_page(read):
    with pytest.raises(MaingradError, match=r"a.txt, line 51: byte 0xe9 is not valid utf-8.*--encoding"):
        read("a.txt", "naïve café\n".encode() * 50 + b"caf\xe9\n")


def test_the_encoding_option_overrules_the_detector(read):
    assert read("a.txt", "café".encode("cp1252"), encoding="cp1251") == [{"text": "cafй"}]


def test_a_byte_order_mark_overrules_the_encoding_option(read):
    assert read("a.txt", "café".encode("utf-8-sig"), encoding="cp1251") == [{"text": "café"}]


CLEAN = [{"prompt": "Hi, there", "completion": "007"}, {"prompt": "a;b", "completion": "NA"}]
BODY = '"Hi, there",007\na;b,NA\n'


@pytest.mark.parametrize(
    "text",
    [
        " PROMPT ,Completion\n" + BODY,
        "Export of 3 May\n\nprompt,completion\n" + BODY,
        "Text,\n,\nprompt,completion\n" + BODY,
        "By,me\nOn,Monday\nprompt,completion\n" + BODY,
        'prompt,completion\n\n"Hi, there",007\n,\n   \na;b,NA\n,\n',
        'prompt;completion\nHi, there;007\n"a;b";NA\n',
        'sep=;\nprompt;completion\nHi, there;007\n"a;b";NA\n',
        "prompt\tcompletion\nHi, there\t007\na;b\tNA\n",
        "prompt|completion\nHi, there|007\na;b|NA",
        'prompt, completion\n"Hi, there", "007"\na;b, NA\n',
        'prompt,completion,\n"Hi, there",007,\na;b,NA,\n',
        'prompt,completion\n"Hi, there",007,\na;b,NA,\n',
        'prompt,completion\n"Hi, there",007\n\ufeffprompt,completion\na;b,NA\n',
    ],
)
def test_a_table_as_people_save_it(read, text):
    assert read("a.csv", text) == CLEAN


@pytest.mark.parametrize("title", ["Questions,", "By,me\n", "Exported,2024-05-03", "Owner:,me"])
def test_title_rows_above_a_text_column_are_skipped_with_a_note(read, caplog, title):
    rows = [{"text": "a b", "id": "1"}, {"text": "c", "id": "2"}]
    assert read("a.csv", f"{title}\n{table(rows)}") == rows
    assert "the lines above it are passed over" in caplog.text


@pytest.mark.parametrize("title", ["", "Title\n"])
@pytest.mark.parametrize("kinds", [("image", "text", "audio", "image"), ("text", "image", "text")])
def test_a_cell_that_says_text_does_not_make_its_row_the_header(read, title, kinds):
    rows = [{"sentence": f"word{at}", "kind": kind} for at, kind in enumerate(kinds)]
    assert read("a.csv", title + table(rows)) == rows


@pytest.mark.parametrize(
    "start", ["sentence,kind\n\n", "sentence,kind\nhi,audio\n\n", "sentence 2024,kind\n"]
)
def test_a_category_named_text_is_no_header_though_its_row_stands_out(read, start):
    rows = read("a.csv", start + "hello,text\nthere,image\n")
    assert [row["kind"] for row in rows[-2:]] == ["text", "image"]


def test_commas_in_a_table_of_one_column_are_text(read):
    assert read("a.csv", 'text\nyes, sure\n"no, never"\na;b\n') == [
        {"text": text} for text in ("yes, sure", "no, never", "a;b")
    ]


def test_quotes_in_an_unquoted_tsv_are_text(read):
    assert read("a.tsv", 'text\tid\n"Hi" he said\t1\n5" disk\t2\n') == [
        {"text": '"Hi" he said', "id": "1"},
        {"text": '5" disk', "id": "2"},
    ]


def test_a_long_cell_is_read_and_the_csv_modules_limit_is_left_alone(read):
    limit = csv.field_size_limit()
    rows = [{"text": "x" * 200_000, "id": "1"}]
    assert read("a.csv", table(rows)) == rows and csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("name", "text", "options", "expected"),
    [
        ("a.csv", BODY, {"column_names": ["prompt", "completion"]}, CLEAN),
        ("a.csv", "x,y\nq,a\n1,2\n", {"header_line": 2}, [{"q": "1", "a": "2"}]),
        ("a.dat", "q:a\n1:2\n", {"separator": ":"}, [{"q": "1", "a": "2"}]),
    ],
)
def test_an_option_settles_how_a_table_is_read(read, name, text, options, expected):
    assert read(name, text, **options) == expected


def test_records_are_detected_under_another_suffix(read):
    assert read("excel.txt", FILES["a.tsv"].encode("utf-16")) == ROWS
    assert read("part-0000", FILES["a.JSONL"]) == ROWS


def test_file_format_text_turns_detection_off(read):
    assert read("a.txt", FILES["a.JSONL"], file_format="text") == [{"text": FILES["a.JSONL"]}]


def test_prose_that_starts_like_a_record_stays_text(read):
    for prose in ("Text, they say, is plain.\n", '{"a": 1} is an object.\n'):
        assert read("a.txt", prose) == [{"text": prose}]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_json_in_any_arrangement(read, name):
    assert read(name, FILES["a.JSONL"]) == ROWS
    assert read(name, json.dumps(ROWS)) == ROWS
    assert read(name, "".join(json.dumps(row, indent=1) + "\n" for row in ROWS)) == ROWS
    assert read(name, json.dumps({"version": 1, "data": ROWS}, indent=1)) == ROWS
    assert read(name, '{"TEXT": "a\\r\\nb"}') == [{"text": "a\r\nb"}]


scalars = st.none() | st.booleans() | st.integers() | st.text(st.characters(codec="utf-8"))
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3), max_leaves=4)


@quick
@given(st.lists(values, min_size=1, max_size=4), st.sampled_from([None, 1]), st.integers(1, 9), st.booleans())
def test_an_array_is_read_alike_wherever_its_blocks_end(tmp_path_factory, items, indent, block, escaped):
    rows, path = [{"v": item} for item in items], tmp_path_factory.getbasetemp() / "blocks.json"
    text = json.dumps(rows, indent=indent, ensure_ascii=escaped)
    path.write_bytes(text.replace("\n", "\r\n").encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "BLOCK", block)
        records = list(read_records(path, DataOptions(encoding="utf-8")))
    assert [record.fields for record in records] == rows
    starts = [at for at, line in enumerate(text.split("\n"), 1) if line == " {"]
    assert [record.line for record in records] == (starts if indent else [1] * len(rows))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not valid JSON (Unterminated string"),
        (b'{"text": "a"} {"text": "b"}', "not valid JSON (Extra data"),
        (b'{"text": "a",}', "not valid JSON (a comma after"),
        (b"{'text': 'a'}", "not valid JSON (JSON's strings take"),
        (b'{"text": "a", "text": "b"}', "not valid JSON (one of the keys"),
        (b'{"text": "a", "Text": "b"}', "two of the fields"),
        (b'["a"]', "expected an object"),
        (b'{"text": "caf\xe9"}', "byte 0xe9 is not valid utf-8"),
        (b'{"text": "\\ud83d"}', "not valid JSON (a string holds \\ud83d"),
        (b"{\0}", "a NUL byte"),
        pytest.param(b"[" * 100_000, "not valid JSON (nested more than 64", id="very deep"),
        pytest.param(b'{"a":' + b"[" * 64 + b"]" * 64 + b"}", "not valid JSON (nested more", id="deep"),
    ],
)
def test_a_broken_line_is_named(read, line, cause):
    with pytest.raises(MaingradError, match=re.escape(f"a.jsonl, line 3: {cause}")):
        read("a.jsonl", '{"text": "fïne"}\n\n'.encode() + line + b"\n")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", '[\n{"text": "a"},\n{"text": "b"\n"x": 1}]', "line 4: not valid JSON (Expecting ','"),
        ("a.json", '[\n{"text": "a"}\n{"text": "b"}]', "line 3: not valid JSON (expected a comma"),
        ("a.json", '[\n{"text": "a"},\n', "line 3: not valid JSON (the file ends before"),
        ("a.json", '[{"text": "a"}, 5]', "line 1 (record 2): expected an object"),
        ("a.json", "[" * 100_000, "line 1: not valid JSON (nested more than 64"),
        ("a.json", '\n```json\n[{"text": "a"}]\n```', "line 2: a Markdown code fence"),
        ("a.csv", 'text,id\n"a\nb",1\nc, d,2\ne,3\n', "line 4: 3 cell(s), but the table has 2"),
        ("a.csv", "text,id,note\na,1,\nc, d,2,\n", "line 3: 4 cell(s), but the table has 3"),
        ("a.csv", 'text,id\na,1\n"b,2\nc,3\n', "line 3: a quote is never closed"),
        ("a.csv", 'text,id\na,1\n"b" c,2\n', "line 3: a quote is closed in the middle"),
        ("a.csv", "text,TEXT\na,b\n", 'line 1: two columns are named "text"'),
        ("a.csv", "text,id\n", "a.csv is empty"),
        ("a.json", "[]", "a.json is empty"),
        ("a.txt", "", "a.txt is empty"),
        ("a.txt", "\ufeff \r\n", "a.txt is empty"),
        ("a.txt", "a\nbc".encode("utf-16")[:-1], "a.txt: 'utf-16-le' codec can't decode byte 0x63"),
        ("a.parquet", "text\n", "a.parquet as Parquet"),
        ("a.xlsx", "PK", "Save the sheet as CSV"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_broken_file_is_named(read, name, content, cause):
    with pytest.raises(MaingradError, match=re.escape(cause)):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "', "x"),
        ("a.json", '[\n{"text": "', "x"),
        ("a.json", '[\n{"ids": [', "1,"),
        ("a.csv", 'text,id\n"', "xxxxxxx\n"),
    ],
)
def test_a_huge_record_is_refused_before_its_end_is_read(read, name, start, filler):
    # The NUL would be the error if the reader came so far.
    content = gzip.compress((start + filler * ((4 << 20) // len(filler)) + "\0").encode(), 1)
    with pytest.raises(MaingradError, match="line 2: the record is larger than 1 MB"):
        read(name + ".gz", content, max_record_mb=1)


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [
        ("a.jsonl", "", '{"text": "%s"}\n', ""),
        ("a.json", "[", '{"text": "%s"},', "{}]"),
        ("a.csv", "text\n", "%s\n", ""),
    ],
)
def test_memory_does_not_grow_with_the_file(tmp_path, name, start, row, end):
    (tmp_path / name).write_text(start + row % ("x" * 20_000) * 1000 + end)
    records = read_records(tmp_path / name)
    next(read_records(tmp_path / name))
    tracemalloc.start()
    try:
        assert sum(1 for _ in records) >= 1000
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_parquet_and_arrow_rows_are_records(tmp_path):
    rows = pyarrow.Table.from_pylist([{name.upper(): value for name, value in row.items()} for row in ROWS])
    pyarrow.parquet.write_table(rows, tmp_path / "a.parquet", row_group_size=3)
    pyarrow.feather.write_feather(rows, tmp_path / "b.arrow")
    records = list(read_records(tmp_path))
    assert [record.fields for record in records] == ROWS * 2
    assert records[4].place.endswith("a.parquet, row 5")


def test_a_huge_parquet_row_is_refused(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a", "b" * (2 << 20)]}), tmp_path / "a.parquet")
    with pytest.raises(MaingradError, match="row 2: the record is larger than 1 MB"):
        list(read_records(tmp_path, DataOptions(max_record_mb=1)))


@pytest.mark.parametrize("name", ["a.pq", "a.parquet.gzip", "a.parquet.gz", "a.snappy.parquet", "a.feather"])
def test_a_folders_columnar_files_are_read_under_their_other_suffixes(tmp_path, name):
    write = pyarrow.feather.write_feather if "feather" in name else pyarrow.parquet.write_table
    write(pyarrow.Table.from_pylist(ROWS), tmp_path / name)
    assert [record.fields for record in read_records(tmp_path)] == ROWS


def test_parquet_is_known_by_its_first_bytes(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "part-0000")
    assert [record.fields for record in read_records(tmp_path / "part-0000")] == ROWS


def test_a_timestamp_that_python_cannot_hold_spoils_only_its_own_cell(tmp_path):
    times = pyarrow.array([0, 2**62], pyarrow.timestamp("us"))
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a", "b"], "at": times}), tmp_path / "a.parquet")
    first, second = (record.fields for record in read_records(tmp_path))
    assert (first["text"], first["at"].year, second["text"]) == ("a", 1970, "b")
    assert isinstance(second["at"], OverflowError)


def test_a_parquet_map_is_an_object(tmp_path):
    maps = pyarrow.array(
        [[[("city", "Oslo")]]], pyarrow.list_(pyarrow.map_(pyarrow.string(), pyarrow.string()))
    )
    pyarrow.parquet.write_table(pyarrow.table({"arguments": maps}), tmp_path / "a.parquet")
    assert [record.fields for record in read_records(tmp_path)] == [{"arguments": [{"city": "Oslo"}]}]


@pytest.mark.parametrize("dictionary", [True, False])
def test_a_small_parquet_file_of_huge_cells_takes_memory_for_a_few(tmp_path, dictionary):
    size = 2 << 20
    cells = pyarrow.table({"text": pyarrow.chunked_array([["a" * size]] * 64)})
    pyarrow.parquet.write_table(cells, tmp_path / "a.parquet", compression="zstd", use_dictionary=dictionary)
    before = pyarrow.total_allocated_bytes()
    tracemalloc.start()
    try:
        held = [pyarrow.total_allocated_bytes() - before for _ in read_records(tmp_path)]
        assert len(held) == 64 and max(held) + tracemalloc.get_traced_memory()[1] < 24 * size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv", "a.parquet", "a.json.gz"])
def test_a_git_lfs_pointer_is_named(read, name):
    with pytest.raises(MaingradError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        read(name, f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n")


def no_rows():
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"]}).slice(0, 0), file)
    return file.getvalue()


EMPTY = {
    "b.txt": b" \r\n",
    "b.json": b"[]",
    "b.csv": b"text,id\n",
    "b.jsonl.gz": gzip.compress(b""),
    "b.parquet": no_rows(),
    "b.arrow": b"",
}


@pytest.mark.parametrize("name", EMPTY)
def test_an_empty_file_among_others_is_passed_over_with_a_note(tmp_path, caplog, name):
    (tmp_path / "a.json").write_text(json.dumps(ROWS))
    (tmp_path / name).write_bytes(EMPTY[name])
    assert [record.fields for record in read_records(tmp_path)] == ROWS
    assert f"{name}: passed over, as it is empty" in caplog.text


def test_a_folder_of_empty_files_is_refused(tmp_path):
    for name, content in EMPTY.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(MaingradError, match="every data file is empty"):
        list(read_records(tmp_path))


@pytest.mark.parametrize(
    ("name", "content"),
    [("a\x1b[2J.jsonl", "{"), ("a\x9b2J.xlsx", ""), ("a.jsonl", '{"\x1b[2J": 1, "\x1b[2J": 2}')],
)
def test_an_error_shows_escape_codes_as_text(read, name, content):
    with pytest.raises(MaingradError, match=r"\\(x1b|x9b|u001b)\[?2J") as caught:
        read(name, content)
    assert str(caught.value).isprintable()


def test_a_note_shows_escape_codes_as_text(tmp_path, caplog):
    for name in ("a\x1b[2J.txt", "b\x1b[2J.png"):
        (tmp_path / name).write_text(FILES["a.JSONL"], encoding="utf-8")
    list(read_records(tmp_path))
    assert [note.isprintable() and r"\x1b[2J" in note for note in caplog.messages] == [True, True]


def test_folders_and_patterns(tmp_path, caplog):
    for name in ("b.txt", "a [1].txt", "sub/c.TXT", ".hidden/d.txt", "README.md", "photo.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)

    def texts(*names):
        return [record.fields["text"] for record in read_records([f"{tmp_path}/{name}" for name in names])]

    assert texts("") == texts("**") == ["a [1].txt", "b.txt", "sub/c.TXT"]
    assert "passed over 2 file(s) (README.md, photo.png)" in caplog.text
    assert texts("s*", "*.txt", "a [1].txt") == ["sub/c.TXT", "a [1].txt", "b.txt", "a [1].txt"]
    (tmp_path / "empty").mkdir()
    for name, cause in (("*.csv", "no data file matches"), ("x.csv", "not exist"), ("empty", "no data file")):
        with pytest.raises(MaingradError, match=cause):
            check_sources([tmp_path / name])


def test_a_hub_data_set_and_one_saved_to_disk(tmp_path, monkeypatch):
    import datasets

    # A local folder stands in for the hub; the library is the real one.
    (tmp_path / "repo").mkdir()
    uneven = [
        {"prompt": "a", "calls": [{"arguments": arguments}]} for arguments in ({"x": 1}, {"x": "y", "z": []})
    ]
    for split, rows in (("train", uneven), ("test", uneven[:1])):
        (tmp_path / "repo" / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    real = datasets.load_dataset
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)

    def load(name, config, split):
        assert name == "someone/chats"
        return real(str(tmp_path / "repo"), config, split=split, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset", load)
    assert [record.fields for record in read_records("someone/chats")] == uneven
    assert [record.fields for record in read_records("hf://datasets/someone/chats:test")] == uneven[:1]
    with pytest.raises(MaingradError, match=r"could not be loaded .*Unknown split"):
        list(read_records("someone/chats:dev"))
    load("someone/chats", None, "train").save_to_disk(tmp_path / "saved")
    assert [record.fields for record in read_records(tmp_path / "saved")] == uneven
    load("someone/chats", None, "train").to_parquet(tmp_path / "a.parquet")
    assert [record.fields for record in read_records(tmp_path / "a.parquet")] == uneven


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "utf-9"},
        {"encoding": "hex"},
        {"separator": "ab"},
        {"record_format": "chat"},
        {"dataset_num_proc": 0},
        {"packing": "false"},
        {"record_format": "messages", "dataset_text_field": "body"},
    ],
)
def test_a_bad_option_is_refused(options):
    with pytest.raises(MaingradError, match=next(iter(options))):
        DataOptions(**options)


def test_options_take_the_loose_forms_of_their_values():
    assert [DataOptions(packing=value).packing for value in (1, 0, None)] == [True, False, False]
    assert DataOptions(column_names={"a": 1, "b": 2}.keys()).column_names == ("a", "b")
    assert DataOptions(dataset_split=pytest.importorskip("datasets").Split.TEST).dataset_split == "test"


def test_options_and_records_need_no_torch():
    code = (
        "import sys; from maingrad.data import DataOptions, read_records; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_tokenising_does_not_load_the_compiler():
    code = "import sys; from maingrad.data import load_samples; assert 'torch._dynamo' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
