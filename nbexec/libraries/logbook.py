"""Logbook: compiled code keeps its stack of handlers."""

HIDDEN_CALLS = ("logbook.push_application", "logbook.push_thread", "logbook.push_context")
