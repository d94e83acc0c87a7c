"""Finds, compares and updates live objects. Each walker asks the type's adapter, and knows no library.

in the kernel: reach lists what some values hold
in the job:    snapshot before and after -> diff -> patches
in the kernel: patches are applied to the twins
"""
