"""A backend with no capabilities, for testing what the core supplies."""

import subprocess

from nbexec.backends import Backend, Status


class Minimal(Backend):
    poll_interval = 0.2

    def __init__(self):
        self.processes = {}

    def submit(self, spec):
        with open(spec.log, "a") as log:
            process = subprocess.Popen(
                spec.argv, env=spec.env, stdout=log, stderr=log, start_new_session=True
            )
        self.processes[str(process.pid)] = process
        return str(process.pid)

    def poll(self, native_ids):
        codes = {pid: self.processes[pid].poll() for pid in native_ids if pid in self.processes}
        return {
            pid: Status("running" if code is None else "failed" if code else "done", exit_code=code)
            for pid, code in codes.items()
        }
