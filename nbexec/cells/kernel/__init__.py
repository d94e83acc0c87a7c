"""The kernel's side of a cell. It needs no IPython shell and no client, only a namespace and folders.

submit:      planning -> claims -> a Submission in the name_table
plain cell:  plain_cell asks the name_table what blocks it, and reports what it wrote
result:      merging plans, patches the objects, and has the name_table commit
elsewhere:   a stored_part or a resident's pairing is the place of each value that the kernel lacks
"""
