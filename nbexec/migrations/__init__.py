"""Opens what earlier releases have stored. Nothing here serves a process that runs an earlier release.

`renames` says where the code that a pickle or a queued job names is now, and which keys of messages have
changed. Each other file reads one thing in a form that is no longer written.
"""
