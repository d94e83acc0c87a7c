"""Makes the few kinds of widget that views are built from.

Each layout and style is a widget too, and costs as much to make, so they are shared.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

from nbexec.notebook.widgets import clicks, markup
from nbexec.notebook.widgets.transcript import Item

_CARD = {
    "flex_flow": "row wrap",
    "align_items": "flex-start",
    "justify_content": "flex-end",
    "border": f"1px solid {markup.LINE}",
    "padding": "2px 6px",
    "margin": "2px 0",
}
_LAYOUTS: dict[str, dict[str, str]] = {
    "card": _CARD,
    "nested": {**_CARD, "flex": "0 0 100%"},
    "row": {
        "flex": "0 0 100%",
        "flex_flow": "row wrap",
        "justify_content": "flex-end",
        "min_width": "0",
        "border_top": f"1px solid {markup.LINE}",
    },
    "head": {"flex": "1 1 260px", "min_width": "0", "margin": "4px 2px 2px"},
    "beside": {"flex": "1 1 auto", "min_width": "0", "height": "auto", "margin": "2px 10px 2px 6px"},
    "full": {"flex": "0 0 100%", "width": "100%", "min_width": "0", "margin": "0", "padding": "0 2px"},
    "line": {"flex": "0 0 100%", "flex_flow": "row wrap", "align_items": "center", "min_width": "0"},
    "unseen": {"display": "none"},
    "column": {"flex_flow": "column", "width": "100%", "min_width": "0"},
    "button": {
        "width": "auto",
        "height": "26px",
        "margin": "1px 2px",
        "padding": "0 8px",
        "flex": "0 0 auto",
    },
    "field": {"width": "140px", "margin": "2px 10px 2px 2px"},
    "choice": {"width": "auto", "min_width": "150px", "margin": "2px 10px 2px 2px"},
}


_caches: list[Any] = []


def share_anew() -> None:
    """Make new layouts and styles from now on, for a page that has not loaded the old ones yet.

    A page cannot load widgets while the kernel is busy. If it meets a new one that refers to an old one
    meanwhile, it shows "Loading widget..." for all of them, for good.
    """
    for cache in _caches:
        cache.cache_clear()


def _shared(make: Callable[..., Any]) -> Callable[..., Any]:
    _caches.append(cached := functools.cache(make))

    def get(*key: Any) -> Any:
        if cached(*key).comm is None:  # after Widget.close_all()
            cached.cache_clear()
        return cached(*key)

    return get


layout = _shared(lambda name: widgets.Layout(**_LAYOUTS[name]))
_html_style = _shared(lambda: widgets.widget_string.HTMLStyle())
_button_style = _shared(lambda: widgets.ButtonStyle(font_size="12px"))
_label_style = _shared(lambda: widgets.widget_description.DescriptionStyle(description_width="initial"))
_text_style = _shared(lambda: widgets.widget_string.TextStyle(description_width="initial"))


def html(value: str = "", kind: str = "full") -> widgets.HTML:
    return widgets.HTML(value, layout=layout(kind), style=_html_style())


def box(children: Sequence[Any], kind: str, name: str = "") -> widgets.Box:
    return widgets.Box(tuple(children), layout=layout(kind), _dom_classes=(name,) if name else ())


def button(
    label: str, tooltip: str, action: Callable[[], object], *, early: bool = True, **more: Any
) -> widgets.Button:
    """Make a button. Unless it is `early`, its clicks wait until the kernel is free."""
    made = widgets.Button(
        description=label, tooltip=tooltip, layout=layout("button"), style=_button_style(), **more
    )
    made.on_click(lambda _: action())
    return clicks.take_early(made) if early else made


def text(label: str, hint: str) -> widgets.Text:
    return widgets.Text(description=label, placeholder=hint, layout=layout("field"), style=_text_style())


def number(label: str, most: int) -> widgets.BoundedIntText:
    return widgets.BoundedIntText(max=most, description=label, layout=layout("field"), style=_label_style())


def choice(label: str, options: list[str]) -> widgets.Dropdown:
    return widgets.Dropdown(options=options, description=label, layout=layout("choice"), style=_label_style())


def put(widget: Any, trait: str, value: Any) -> int:
    """Set a trait, and say whether that sent a message."""
    if getattr(widget, trait) == value:
        return 0
    setattr(widget, trait, value)
    return 1


class Outputs:
    """Each output has its own widget, so that a line of text does not send the figures again."""

    def __init__(self) -> None:
        self.widgets: tuple[Any, ...] = ()
        self._shown: dict[Item, tuple[Any, Any]] = {}  # its widget, and what that was made from
        self._spare: list[Any] = []

    def show(self, items: Sequence[Item], lines: int | None) -> int:
        sent = 0
        # A live plot's next frame takes the widget of the last, so nothing flickers.
        self._spare[:0] = [self._shown.pop(item)[0] for item in list(self._shown) if item not in items]
        for item in items:
            kind = widgets.HTML if markup.is_simple(item) else widgets.Output
            widget, source = self._shown.get(item, (None, None))
            if type(widget) is not kind:
                self._spare += [widget] if widget else []
                widget, source = next((w for w in self._spare if type(w) is kind), None), None
                if widget is None:
                    widget = html() if kind is widgets.HTML else widgets.Output(layout=layout("full"))
                    sent += 1
                else:
                    self._spare.remove(widget)
            if source != (item.text, item.data, lines):
                if kind is widgets.HTML:
                    sent += put(widget, "value", markup.block(markup.item_html(item, lines)))
                else:
                    shown = {"output_type": "display_data", "data": item.data, "metadata": item.metadata}
                    sent += put(widget, "outputs", (shown,))
                sent += item.size >> 16  # a large message counts as many
            self._shown[item] = (widget, (item.text, item.data, lines))
        self.widgets = tuple(self._shown[item][0] for item in items)
        return sent

    def close(self) -> None:
        for widget in (*self.widgets, *self._spare):
            widget.close()
