"""This folder is on the PYTHONPATH of a job's subprocesses, so its files import nothing of ours."""
