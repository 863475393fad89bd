import json
import re
from html.parser import HTMLParser

import pytest

from maingrad.cli import main

HOSTILE = "</title></script><img src=x onerror='alert(1)'> \"{{name}}\" &amp; é"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.charts, self.paths = [], [], {}, []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append((tag, attributes))
        if tag == "svg":
            self.charts[attributes["aria-label"]] = json.loads(attributes["data-lines"])

    def handle_data(self, data):
        self.texts.append(data.strip())

    def values(self, title, line=0):
        return [(step, value) for _, step, value in self.charts[title][line]["points"]]


def write_run(folder, records, tail="", **about):
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records) + tail)
    (folder / "run.json").write_text(json.dumps({"maingrad": "1", **about}))
    return str(folder)


def record(step, **changes):
    usual = {"loss": 4 / step, "grad_norm": 1.5, "learning_rate": 1e-3, "loss_scale": 256}
    return {"step": step, "tokens_per_second": 2000, "time_data": 0.001} | usual | changes


def test_runs_are_overlaid_and_the_users_text_stays_text(tmp_path, capsys):
    first = write_run(
        tmp_path / "a",
        [record(1, time_save=0.8), record(2, loss=-1), record(4, eval_loss=1.25, **{f"eval_{HOSTILE}": 1})],
        tail='{"step": 5, "lo',
        options={"run_name": HOSTILE, HOSTILE: 1},
        summary={"data": HOSTILE},
    )
    second = write_run(tmp_path / "b", [record(8)])
    assert main(["report", first, second]) == 0
    assert capsys.readouterr().out == f"{first}/report.html\n"

    page = Page(tmp_path / "a" / "report.html")
    loss = "Loss (dashed: evaluation)"
    assert [line["label"] for line in page.charts[loss]] == [HOSTILE, "b", f"{HOSTILE} (evaluation)"]
    assert page.values(loss) == [("1", "4"), ("2", "not finite"), ("4", "1")]
    assert (page.values(loss, 1), page.values(loss, 2)) == ([("8", "0.5")], [("4", "1.25")])
    for title in ("Gradient norm", "Learning rate", "Loss scale", "Throughput", f"Evaluation: {HOSTILE}"):
        assert any(chart.startswith(title) for chart in page.charts)
    # The save took 0.8 s in one step of four.
    assert {"save", "200"} <= set(page.texts)
    assert page.texts.count(HOSTILE) >= 4
    tags = [tag for tag, _ in page.tags]
    assert (tags.count("script"), tags.count("img")) == (1, 0)
    assert not any({"src", "href", "onerror"} & attributes.keys() for _, attributes in page.tags)
    assert not re.search(r"https?:|url\(|@import", (tmp_path / "a" / "report.html").read_text("utf-8"))


def test_a_higher_value_is_drawn_higher_and_a_later_step_further_right(tmp_path):
    main(["report", write_run(tmp_path / "a", [record(1, loss=1), record(2, loss=3), record(4, loss=2)])])
    path = next(at["d"] for _, at in Page(tmp_path / "a" / "report.html").tags if at.get("class") == "line")
    x1, y1, x2, y2, x3, y3 = map(float, re.findall(r"[\d.]+", path))
    assert y2 < y1 and y3 == pytest.approx((y1 + y2) / 2, abs=0.1)
    assert x1 < x2 and x3 - x2 == pytest.approx(2 * (x2 - x1), abs=0.2)


def test_a_long_run_gives_a_small_page_that_keeps_its_spike(tmp_path):
    records = [record(step, **({"loss": 99} if step == 7777 else {})) for step in range(1, 20_001)]
    assert main(["report", write_run(tmp_path / "a", records), "-o", str(tmp_path / "page.html")]) == 0
    assert ("7,777", "99") in Page(tmp_path / "page.html").values("Loss")
    assert (tmp_path / "page.html").stat().st_size < 300_000


def test_runs_of_one_name_are_told_apart_and_a_report_is_replaced(tmp_path):
    runs = [write_run(tmp_path / parent / "out", [record(1)]) for parent in "ab"]
    assert (main(["report", runs[0]]), main(["report", *runs])) == (0, 0)
    assert [line["label"] for line in Page(tmp_path / "a/out/report.html").charts["Loss"]] == runs


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (None, [], "cannot read .*metrics.jsonl: No such file"),
        ("", [], "no logged step yet"),
        ('{"step": 1}\n{"step": \n', [], "line 2: not a JSON object"),
        ('{"step": "one"}\n', [], "line 1: not a JSON object with a numeric step"),
        ('{"step": 1}\n', ["-o", "metrics.jsonl"], "exists, and is no report"),
        ('{"step": 1}\n', ["-o", "no/such.html"], "cannot write no/such.html"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_overwritten(tmp_path, monkeypatch, capsys, content, flags, cause):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        (tmp_path / "metrics.jsonl").write_text(content)
    assert main(["report", ".", *flags]) == 2
    assert re.search(cause, capsys.readouterr().err)
    assert [path.read_text() for path in tmp_path.iterdir()] == [content] * (content is not None)


def test_a_broken_description_is_named_and_the_curves_are_still_drawn(tmp_path):
    folder = write_run(tmp_path / "run", [record(1), record(2)])
    (tmp_path / "run" / "run.json").write_text('{"maingrad": ')
    with pytest.warns(UserWarning, match="run.json describes no run"):
        assert main(["report", folder]) == 0
    assert "<svg" in (tmp_path / "run" / "report.html").read_text()
