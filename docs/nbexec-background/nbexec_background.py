"""Runs each job as a detached process of low priority: `%%submit -b background --native nice=19`."""

import contextlib
import subprocess

import psutil

from nbexec import JobState, SubmitError
from nbexec.backends import Backend, Capability, Status


class Background(Backend):
    capabilities = frozenset({Capability.CANCEL})
    options = frozenset({"native"})
    poll_interval = 1.0

    def __init__(self):
        self.children = {}

    def check(self, options):
        super().check(options)
        if options.mem or set(options.native) - {"nice"}:
            raise SubmitError("The backend 'background' takes no `mem`, and only `nice` in `native`.")

    def submit(self, spec):
        argv = ["nice", "-n", str(spec.native.get("nice", 10)), *spec.argv]
        with open(spec.log, "a") as log:
            child = subprocess.Popen(
                argv, env=spec.env, cwd=spec.folder, stdout=log, stderr=log, start_new_session=True
            )
        native_id = f"{child.pid}-{spec.id}"
        self.children[native_id] = child
        return native_id

    def poll(self, native_ids):
        statuses = {}
        for native_id in native_ids:
            if child := self.children.get(native_id):
                code = child.poll()
                state = JobState.RUNNING if code is None else JobState.FAILED if code else JobState.DONE
                statuses[native_id] = Status(state, exit_code=code)
            elif process_of(native_id):  # an earlier kernel started it
                statuses[native_id] = Status(JobState.RUNNING)
        return statuses

    def cancel(self, native_id):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process := process_of(native_id):
                process.terminate()


def process_of(native_id):
    """Process ids are reused, so look for the job's id in the command line too."""
    pid, _, job_id = native_id.partition("-")
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(int(pid))
        if any(job_id in word for word in process.cmdline()):
            return process
    return None
