"""What a job needs besides its values: modules, files, settings and random streams."""
