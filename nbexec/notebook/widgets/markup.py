"""Writes HTML in the theme's colours. Styles are inline, since untrusted notebooks lose style sheets.

Each function takes plain text and escapes it, unless a parameter's name ends in `_html`.
"""

from __future__ import annotations

import base64
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from html.parser import HTMLParser
from typing import Any

from nbexec.notebook.widgets.transcript import Item
from nbexec.system.units import shorten

Bundle = tuple[dict[str, Any], dict[str, Any]]  # data and metadata
NOTHING: Bundle = ({"text/html": ""}, {})  # takes no room; nbconvert would warn of a bundle with nothing

MUTED = "var(--jp-ui-font-color2,#808080)"
LINE = "rgba(128,128,128,.3)"
WASH = "rgba(128,128,128,.16)"
COLOURS = {
    "done": "var(--jp-success-color1,#388e3c)",
    "failed": "var(--jp-error-color1,#d32f2f)",
    "cancelled": "#757575",
    "running": "var(--jp-brand-color1,#1976d2)",
    "suspended": "#9c6ade",
    "queued": "var(--jp-warn-color1,#f57c00)",
    "held": "#9c6ade",
    "waiting": "#90a4ae",
}
_TEXT = (
    "font-family:var(--jp-ui-font-family,sans-serif);font-size:var(--jp-ui-font-size1,13px);"
    "line-height:20px;color:var(--jp-ui-font-color1,inherit);overflow-wrap:anywhere;"
)
_CODE = "font-family:var(--jp-code-font-family,monospace);"
_PRE = (
    f"{_CODE}font-size:var(--jp-code-font-size,13px);line-height:1.35;white-space:pre-wrap;"
    "overflow-wrap:anywhere;margin:2px 0;padding:2px 0;color:var(--jp-content-font-color1,inherit);"
)
_ESCAPES = re.compile(r"\x1b(?:\[([0-9;:?]*)([@-~])|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-9A-B]|)")
_ANSI = [
    *("#3e424d", "#e75c58", "#00a250", "#ddb62b", "#208ffb", "#d160c4", "#60c6c8", "#c5c1b4"),
    *("#707584", "#e75c58", "#00a250", "#b27d12", "#208ffb", "#d160c4", "#258f8f", "#a1a6b2"),
]
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/svg+xml")
_HTML_WILL_DO = {"text/plain", "text/html", "text/markdown", "text/latex", *_IMAGES}
_NEED_NO_END = frozenset(
    "area base br col dd dt embed hr img input li link meta option p source tbody td th thead tr wbr".split()  # noqa: SIM905
)
_BACKGROUNDS = {"light": ";background:#fff", "dark": ";background:#111"}
# The widget's place is the nearest one above. An output that is out of view may not be in the page yet.
_FALLBACK_SCRIPT = """(page => {
  const mend = () => {
    let output = element.closest(".jp-OutputArea-child"), place;
    while (!place && (output = output?.previousElementSibling))
      place = output.querySelector(".jupyter-widgets")
        || (/^Loading widget/.test(output.textContent) && output);
    const isDead = place && !place.childElementCount && /^Error/.test(place.textContent);
    if (isDead) place.innerHTML = page;
    else if ((!place || place === output) && ++tries < 3000) setTimeout(mend, tries < 100 ? 100 : 1000);
  };
  let tries = 0;
  if (typeof element !== "undefined" && element?.closest) mend();
})(%s);"""


def block(content_html: str, style: str = "") -> str:
    # The classes keep MathJax from typesetting text between dollar signs.
    return f'<div class="nbexec tex2jax_ignore mathjax_ignore" style="{_TEXT}{style}">{content_html}</div>'


def framed(content_html: str) -> str:
    return block(content_html, f"border:1px solid {LINE};padding:4px 8px;margin:2px 0")


def muted(text: str) -> str:
    return f'<span style="color:{MUTED}">{escape(text)}</span>'


def code(text: str) -> str:
    return f'<span style="{_CODE}background:{WASH};border-radius:3px;padding:0 4px">{escape(text)}</span>'


def badge(state: str, text: str = "") -> str:
    dot = f"display:inline-block;width:9px;height:9px;border-radius:5px;background:{COLOURS[state]}"
    return f'<span style="white-space:nowrap"><span style="{dot}"></span> {escape(text or state)}</span>'


def row(parts_html: Iterable[str]) -> str:
    spaced = " ".join(f'<span style="margin-right:8px">{part}</span>' for part in parts_html if part)
    return f"<div>{spaced}</div>" if spaced else ""


def heading(name: str, *parts_html: str) -> str:
    return row([f"<b>{escape(shorten(name, 80))}</b>", *parts_html])


def callout(content_html: str, state: str = "queued") -> str:
    style = f"border-left:3px solid {COLOURS[state]};padding-left:6px;margin:2px 0;white-space:pre-wrap"
    return f'<div style="{style}">{content_html}</div>'


def bar(shares: Sequence[tuple[str, float]], label: str) -> str:
    """Draw shares of a whole, from 0 to 1, each in its state's colour."""
    parts = "".join(
        f'<div style="float:left;height:6px;width:{int(min(max(share, 0), 1) * 1000) / 10}%;'
        f'background:{COLOURS[state]}"></div>'
        for state, share in shares
    )
    style = f"height:6px;border-radius:3px;overflow:hidden;background:{WASH};margin:3px 0 1px"
    return f'<div role="progressbar" title="{escape(label)}" style="{style}">{parts}</div>'


def strip_ansi(text: str) -> str:
    return _ESCAPES.sub("", text)


def ansi(text: str) -> str:
    out = []
    style: dict[str, str] = {}
    parts = _ESCAPES.split(text)
    for i in range(0, len(parts), 3):
        if i and parts[i - 1] == "m":
            _restyle(style, [int(n) if n.isdigit() and len(n) < 4 else 0 for n in parts[i - 2].split(";")])
        if parts[i]:
            css = ";".join(map(":".join, style.items()))
            out.append(f'<span style="{css}">{escape(parts[i])}</span>' if css else escape(parts[i]))
    return "".join(out)


def _restyle(style: dict[str, str], codes: list[int]) -> None:
    while codes:
        number = codes.pop(0)
        key = "background" if number // 10 in (4, 10) else "color"
        if number == 0:
            style.clear()
        elif number in (1, 22):
            style["font-weight"] = "bold" if number == 1 else "normal"
        elif number in (39, 49):
            style.pop(key, None)
        elif number in (38, 48) and len(codes) >= (needed := 2 if codes[:1] == [5] else 4):
            values, codes = codes[1:needed], codes[needed:]
            style[key] = _colour(values[0]) if needed == 2 else "rgb({},{},{})".format(*values)
        elif number in (38, 48):
            return
        elif number // 10 in (3, 4, 9, 10) and number % 10 < 8:
            style[key] = _ANSI[number % 10 + 8 * (number >= 90)]


def _colour(index: int) -> str:
    if index < 16:
        return _ANSI[index]
    levels = [(index - 16) // divisor % 6 for divisor in (36, 6, 1)]
    rgb = [8 + 10 * (index - 232)] * 3 if index >= 232 else [level and 55 + 40 * level for level in levels]
    return "rgb({},{},{})".format(*rgb)


def pre(text: str, *, error: bool = False) -> str:
    tint = "background:var(--jp-rendermime-error-background,rgba(255,0,0,.12));padding:2px 4px"
    return f'<pre style="{_PRE}{tint if error else ""}">{ansi(text)}</pre>'


def is_simple(item: Item) -> bool:
    """Tell whether it is text or a picture, which `item_html` shows as well as the front end would."""
    return item.data.keys() <= {"text/plain", *_IMAGES}


def item_html(item: Item, lines: int | None = None) -> str:
    if item.kind != "display":
        text = item.shown()
        if lines is not None:
            text = "\n".join(shorten(line, 1000) for line in text.rsplit("\n", lines)[-lines:])
        return pre(text, error=item.kind != "stdout")
    if isinstance(item.data.get("text/html"), str):
        return f"<div>{item.data['text/html']}</div>"  # the job displayed it as HTML
    for mime in filter(item.data.__contains__, _IMAGES):
        data = str(item.data[mime])
        encoded = base64.b64encode(data.encode()).decode() if mime == "image/svg+xml" else escape(data)
        given = item.metadata.get(mime) or {}
        size = "".join(f' {key}="{escape(str(given[key]))}"' for key in ("width", "height") if key in given)
        style = "max-width:100%;height:auto" if "width" in given else "max-width:100%"
        style += _BACKGROUNDS.get(str(item.metadata.get("needs_background")), "")
        label = escape(str(item.data.get("text/plain", "")))
        image = f'<img src="data:{mime};base64,{encoded}" alt="{label}"{size} style="{style}">'
        return f"<div>{image}</div>"
    text = next((item.data[m] for m in ("text/markdown", "text/latex", "text/plain") if m in item.data), "")
    return pre(str(text))


def item_text(item: Item) -> str:
    return str(item.data.get("text/plain", "")) if item.kind == "display" else item.shown()


def bundle(item: Item) -> Bundle:
    """Turn an item into display data, which is all that can be put in a cell that has ended."""
    if item.kind == "display":
        return item.data, item.metadata
    text = item.shown()
    if item.kind == "stdout":
        return {"text/plain": text}, {}
    return {"application/vnd.jupyter.stderr": text, "text/plain": text}, {}


def fit(items: Sequence[Item], room: int) -> list[Bundle]:
    """Put all the items, in order, in at most `room` bundles.

    Those that merging would change are merged last, and then only a line that names them is left.
    """
    runs = [[item] for item in items]
    whole = set(filter(_survives_merging, items if len(items) > room else ()))
    for may_merge in (whole.__contains__, lambda item: True):
        for i in range(len(runs) - 1, 0, -1):
            if len(runs) > room and may_merge(runs[i][0]) and may_merge(runs[i - 1][-1]):
                runs[i - 1] += runs.pop(i)
    return [bundle(run[0]) if len(run) == 1 else _merged(run, whole) for run in runs]


class _OpenTags(HTMLParser):
    def __init__(self, html: str) -> None:
        super().__init__()
        self.open: Counter[str] = Counter()
        self.feed(f"{html}<end>")  # a comment or a quote that is left open swallows that

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self.open[tag] += 1

    def handle_endtag(self, tag: str) -> None:
        self.open[tag] -= 1


def _survives_merging(item: Item) -> bool:
    """Tell whether it shows among other HTML as it would alone, and leaves that as it is."""
    if not isinstance(html := item.data.get("text/html"), str):
        return is_simple(item)
    is_isolated = any(each.get("isolated") for each in (item.metadata, item.metadata.get("text/html") or {}))
    left_open = {tag for tag, count in _OpenTags(html).open.items() if count} - _NEED_NO_END
    return item.data.keys() <= _HTML_WILL_DO and not is_isolated and left_open == {"end"}


def _merged(items: Sequence[Item], whole: set[Item]) -> Bundle:
    html, text = [], []
    for item in items:
        kinds = ", ".join(sorted(item.data.keys() - {"text/plain"}))
        left_out = f"An output ({kinds}) has no room here. `%jobs attach` with the job's id shows it."
        html.append(item_html(item) if item in whole else block(callout(escape(left_out))))
        text.append(item_text(item) if item in whole else left_out)
    return {"text/html": "".join(html), "text/plain": "\n".join(text)}, {}


def fallback(html: str) -> Bundle:
    """Return what a saved notebook shows in the place of a widget whose kernel is gone.

    JupyterLab ignores a widget's HTML in a trusted notebook, and says "Error displaying widget". So a script
    in the next output puts that HTML there. In an untrusted notebook no script runs, and none is needed.
    """
    script = _FALLBACK_SCRIPT % json.dumps(html).replace("</", "<\\/")
    return {"application/javascript": script, "text/html": ""}, {}
