"""`backend` drives Grid Engine through qsub, qstat and qacct.

Beside the job, `node` starts its ranks on other hosts, and has it run again with no client alive.
"""
