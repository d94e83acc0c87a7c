"""Tells what the text of a cell or a function does with names, without running it.

    source -> ipython_syntax -> statements, expressions, scopes -> Usage -> effects
                             -> outside_use, with guesses and known_effects -> Footprint

`syntax` is the way in. What is found here decides only what is sent and who waits, never what changed.
"""
