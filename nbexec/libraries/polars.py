"""polars: its frames pickle themselves, so only the effects of its calls need telling."""

WRAPS_SETTERS = True
CALLS = {
    "writes": "drop_in_place insert_column replace_column scatter",
    "may_be_pure": "scatter",
    "is_in_place": "in_place=",
    "writes_file": r"sink_\w+",
}
