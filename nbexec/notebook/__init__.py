"""Magics, the wait gate and the widgets."""
