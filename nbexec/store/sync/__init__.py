"""Copies jobs to a store on another file system and their results back, for `host` and for HTCondor.

    out:   replicas -> messages over ssh, or HTCondor's file transfer -> the other store
    back:  the other store -> mirror.Sender -> messages -> mirror.Receiver -> the job's folder

`JobRecord.replica` says whether a job has such a copy. Its `manifest` lists the notebook's folder, and the
job asks for more of that through `needs`. `outputs` finds the files that a job has written, `fetch` knows
where each belongs, and `placing` puts it there. `left` knows what stayed behind.
"""
