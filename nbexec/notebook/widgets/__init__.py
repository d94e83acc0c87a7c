"""Cards and the dashboard. Only `parts`, and `panel` and `dashboard` through it, import ipywidgets.

    job folder -> summary, transcript -> subjects -> card -> panel (widgets) or plain (text)
    store -> listing -> dashboard

`markup` writes the HTML, `pacer` times the refreshes, and `frontend` reaches the cell's outputs.
"""
