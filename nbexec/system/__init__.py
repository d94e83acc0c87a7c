"""Small tools around the operating system and Python itself. None of them knows what a job is."""
