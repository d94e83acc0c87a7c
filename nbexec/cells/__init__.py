"""Takes a cell's variables to its job, and brings its changes back.

    kernel/planning -> messages.CellInput -> job_namespace, job_inputs -> the cell runs -> pack_result
        -> dividing -> messages.CellResult -> stored_result, loaded_result -> kernel/merging

A dependent job, and a resident, apply upstream results through the same `stored_result` as the kernel does.
"""
