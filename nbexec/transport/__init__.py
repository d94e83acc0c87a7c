"""A job of release 4b74432 imports these two files on first use, which may be after an upgrade."""
