"""The option `host` sends jobs over ssh to an agent, which runs them on that machine's own backend.

    connect:  backend -> session -> login -> openssh -> bootstrap, which becomes the remote_agent
    submit:   session -> upload -> link -> remote_agent -> that machine's client and backend
    report:   that machine's job folder -> reporter -> link -> session -> endings -> the job's folder here
    download: a large value or file that stayed there -> link -> download -> the store, or the user's folder
    sync:     sync -> login -> build_environment, before any of that

The agent has a store of its own, and `store.sync` carries the files both ways.
"""
