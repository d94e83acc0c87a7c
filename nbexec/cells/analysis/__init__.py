"""Tells what the text of a cell or a function does with names, without running it.

    source -> ipython_syntax -> statements, expressions -> CellFacts -> effects -> the roots that it mutates
                                                                     -> outside_use, guesses -> Footprint

Code is read once, and all else asks its facts. What a call does is in `rules`, and in each library's file.
`syntax` is the way in. What is found here decides only what is sent and who waits, never what changed.
"""
