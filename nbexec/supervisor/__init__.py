"""Jobs on this machine, under a detached supervisor that forks them from warm templates."""
