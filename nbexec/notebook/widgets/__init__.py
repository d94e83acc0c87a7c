"""Cards, the dashboard and the launcher. Only `parts` and the modules that use it import ipywidgets."""
