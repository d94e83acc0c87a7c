import json
import random
import re

import pytest

from nbexec.notebook.widgets import markup
from nbexec.notebook.widgets.transcript import KEPT_LINES, Item, Transcript
from nbexec.store import Store
from tests.notebook.screen import words


class Writer:
    """Writes a job's logs and events as a worker does."""

    def __init__(self, tmp_path):
        self.folder = Store(tmp_path).folder("0" * 12)
        (tmp_path / "jobs" / self.folder.id).mkdir(parents=True)
        self.transcript = Transcript(self.folder, 1)
        self.size = 0

    def print(self, data):
        with open(self.folder.log_path("stdout", 1), "ab") as file:
            self.size += file.write(data)

    def event(self, **event):
        with open(self.folder.events_path(1), "a") as file:
            print(json.dumps({**event, "stdout": self.size, "stderr": 0}), file=file)

    def display(self, text, **more):
        self.event(type="display", data={"text/plain": text}, metadata={}, **more)

    def shown(self):
        self.transcript.update(to_the_end=True)
        return [markup.item_text(item) for item in self.transcript.items]


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        ("10%\r20%\r100%\n", "100%"),
        ("long line\rab", "abng line"),
        ("a\r\nb\r\n", "a\nb"),
        ("one\r", "one"),
        ("1/3\b\b\b2/3\b\b\b3/3", "3/3"),
        ("old text\r\x1b[2Knew", "new"),
        ("é → 漢\n", "é → 漢"),
    ],
)
def test_text_looks_as_on_a_terminal_wherever_the_reads_split_it(tmp_path, printed, shown):
    data = printed.encode()
    for cut in range(len(data)):
        writer = Writer(tmp_path / str(cut))
        for part in (data[:cut], data[cut:]):
            writer.print(part)
            got = writer.shown()
        assert got == [shown], cut


def test_displays_updates_and_clears_keep_their_order(tmp_path):
    writer = Writer(tmp_path)
    writer.print(b"a\n")
    writer.display("first", id="x")
    writer.print(b"b\n")
    writer.display("second", id="x", update=True)
    assert writer.shown() == ["a", "second", "b"]
    writer.event(type="clear", wait=True)
    assert writer.shown() == ["a", "second", "b"]
    writer.print(b"c\n")
    assert writer.shown() == ["c"]
    writer.event(type="clear", wait=False)
    assert writer.shown() == []


def test_a_flood_keeps_its_last_whole_lines(tmp_path):
    writer = Writer(tmp_path)
    writer.print(b"".join(b"%d\n" % n for n in range(200_000)))
    assert writer.shown()[0].split() == [str(n) for n in range(200_000 - KEPT_LINES, 200_000)]
    assert writer.transcript.items[0].cut


def test_colours_become_spans_and_markup_stays_text():
    html = markup.ansi("\x1b[1;31m<b>\x1b[0m\x1b[38;5;28m&\x1b[39m\x1b[?25l\x1b]0;title\x07\x1b[38;2;1m.")
    assert html == (
        '<span style="font-weight:bold;color:#e75c58">&lt;b&gt;</span>'
        '<span style="color:rgb(0,135,0)">&amp;</span>.'
    )


def test_outputs_that_outnumber_the_slots_are_kept_in_order_or_named():
    choose = random.Random(0)
    for _ in range(200):
        kinds = choose.choices(["stdout", "text/html", "application/x-chart"], k=choose.randrange(12))
        items = [
            Item(kind, f"#{n}")
            if kind == "stdout"
            else Item("display", "", {kind: f"#{n}", "text/plain": f"#{n}"})
            for n, kind in enumerate(kinds)
        ]
        bundles = [data for data, _ in markup.fit(items, 4)]
        assert len(bundles) == min(len(items), 4)
        shown = "".join(words(data.get("text/html", data["text/plain"])) for data in bundles)
        found = re.findall(r"#(\d+)|An output \((.*?)\) has no room", shown)
        assert len(found) == len(items)
        assert all(number == str(n) or kind == kinds[n] for n, (number, kind) in enumerate(found))
        assert sum("application/x-chart" in data for data in bundles) + shown.count("no room") == sum(
            kind == "application/x-chart" for kind in kinds
        )
        if kinds.count("application/x-chart") == 1:
            assert "no room" not in shown


@pytest.mark.parametrize(
    ("data", "metadata"),
    [
        ({"text/markdown": "*a*"}, {}),
        ({"text/latex": "$a$"}, {}),
        ({"application/json": {"a": 1}}, {}),
        ({"application/vnd.plotly.v1+json": {}, "text/html": "<div></div>"}, {}),
        ({"text/html": "<b>left open"}, {}),
        ({"text/html": "</div>closes ours"}, {}),
        ({"text/html": "<!-- swallows the rest"}, {}),
        ({"text/html": "<style>td {display: none}</style>"}, {"text/html": {"isolated": True}}),
    ],
)
def test_merging_changes_no_outputs_meaning(data, metadata):
    table = "<table><tr><td>$5\n\n<tr><td>$7</table><br><script>draw()</script>"
    items = [Item("display", "", {"text/html": table}), Item("display", "", data, metadata)]
    ((merged, _),) = markup.fit([*items, Item("stdout", "*text*")], 1)
    assert merged.keys() == {"text/html", "text/plain"} and table in merged["text/html"]
    assert re.search(
        rf"An output \({re.escape(min(data))}.*no room.*\n\*text\*", words(merged["text/html"]), re.S
    )
    assert markup.fit([items[0], items[0], items[1]], 2)[1] == (data, metadata)
