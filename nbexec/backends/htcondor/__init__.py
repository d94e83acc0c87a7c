"""Drives HTCondor through its commands and event logs.

    submit:  backend -> launches (the job's files) -> description -> pool (condor_submit)
    poll:    the job's event log, and now and then pool (condor_q) -> events -> backend

With file transfer, `node` runs the job in a store of its own, and `launches` receives what it sends back.
"""
