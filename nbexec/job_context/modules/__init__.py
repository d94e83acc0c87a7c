"""Makes a job import the same code as the kernel did.

origins -> imported_source, unimported -> frozen -> startup/ imports from the archive
"""
