"""A resident is a job that stays, and runs other jobs in its own process, in order.

    backend -> an entry in the queue, and the doorbell -> process -> cells or calls -> the job's outcome

`resident` has the object that users get. `client/residents.py` starts one, and `cells/resident/` keeps its
variables.
"""
