"""Takes a cell's variables to its job, and brings its changes back.

    kernel/planning -> messages.CellInput -> job_namespace -> the cell runs -> pack_result
        -> messages.CellResult -> loaded_result -> kernel/merging

A dependent job applies its upstream jobs' results through the same `loaded_result` as the kernel does.
"""
