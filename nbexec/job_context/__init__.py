"""Gives a job what it needs besides its values.

    kernel: context.capture <- modules, shipping, settings -> JobContext -> job: context.apply

Most of it is applied only when the job imports the library (`tracking`). `randomness` seeds each job.
"""
