"""The files that mark the course of an attempt. In a folder, each name comes after the attempt's number."""

START = "start.json"
STOPPING = "stopping"
LEFT = "left.json"  # a rank's code has ended
OVER = "over"  # the ranks that still run are to end now
TRACE = "trace.json"
OUTCOME = "outcome.json"
