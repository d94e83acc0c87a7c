"""Makes a job's modules match the kernel's.

source: origins -> imported_source, unimported -> frozen -> startup/ imports from the archive
state:  edits, literals, module_spaces -> module_changes, library_patches -> module_state
"""
