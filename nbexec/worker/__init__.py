"""What runs on the node. A job waits for each import here, so the slow ones are made late.

    launch_script -> shepherd (or a fork server) -> admission -> run -> call, cell or command -> outcome

The job's code runs in `shell`, and its output, figures and progress reach the folder through `attempt`.
`limits_monitor` watches from outside the job's process, and ends it with `process_tree`.
"""
