"""The submitting side: it stores jobs, hands them to backends, and follows their folders.

    executor -> submission -> job folder -> a driver -> backend
    job folder -> watcher -> state_machine -> handle -> job, group -> callbacks

`scheduler_driver` and `supervisor_driver` are the two kinds of `handle.Driver`. `control`
cancels, holds and releases, `waiting` blocks, and `search` and `lookup` find jobs by name.
"""
