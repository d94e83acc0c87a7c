"""Decides what a job asks for.

flags, keywords and `config` files -> `options` -> the job's `environment`
"""
