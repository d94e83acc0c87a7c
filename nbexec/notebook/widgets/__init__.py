"""Cards and the dashboard. Only `parts`, and `panel` and `dashboard` through it, import ipywidgets.

    job folder -> summary, transcript -> subjects -> card -> panel (widgets) or plain (text)
    store -> listing -> dashboard

`markup` writes the HTML, `pacer` times the refreshes, `frontend` reaches the cell's outputs, and `clicks`
says when a click counts.
"""
