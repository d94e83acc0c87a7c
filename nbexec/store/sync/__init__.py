"""Copies jobs to a store on another file system and their results back, for `host` and for HTCondor.

    out:   parcels -> framing, or HTCondor's file transfer -> the other store
    back:  the other store -> mirror.Sender -> framing -> mirror.Receiver -> the job's folder

A parcel is the files and blobs of one job that a run elsewhere needs. `fetch` finds the user's files
that go back with a result, and puts them in place.
"""
