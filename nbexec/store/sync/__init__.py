"""Copies jobs to a store on another file system and their results back, for `host` and for HTCondor.

    out:   parcels -> messages over ssh, or HTCondor's file transfer -> the other store
    back:  the other store -> mirror.Sender -> messages -> mirror.Receiver -> the job's folder

A parcel is the files and blobs of one job that a run elsewhere needs. Its `manifest` lists the
notebook's folder, and the job asks for more of that through `needs`. `outputs` finds the files that a job has
written, `fetch` knows where each belongs, and `placing` puts it there. `left` knows what stayed behind.
"""
