"""On the PYTHONPATH of a job's subprocesses. Any Python may load these, so they import nothing of ours."""
