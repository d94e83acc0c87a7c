"""HTCondor, through its commands and event logs."""
