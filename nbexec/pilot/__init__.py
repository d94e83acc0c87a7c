"""Pilots: one allocation, and many jobs inside it.

A pilot's allocation is an ordinary job, its carrier, which runs `head`. Clients leave job ids in the
carrier's folder. The head keeps the line, and an engine puts each job on a node.
"""
