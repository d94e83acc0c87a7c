"""Runs residents. A resident is a job that stays, and runs other jobs in its own process, in order.

    backend -> the inbox and the link -> process -> cells or calls -> the job's outcome

`resident` has the object that users get. `client/residents.py` starts one, and `cells/resident/` keeps its
variables.
"""
