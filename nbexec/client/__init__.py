"""Jobs as a client sees them: futures, executors, and the threads that follow their folders."""
