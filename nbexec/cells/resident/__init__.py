"""A resident's end of its pairing with a kernel. The kernel's end is `kernel/pairing.py`.

    messages.Update -> namespace -> the cell runs -> packing, with measuring -> a CellResult with its Holdings

`saving` writes all that it holds when it ends, and gives that to the next resident of its name.
"""
