from __future__ import annotations

import contextlib
import dataclasses
import glob
import os
import pwd
import shlex
import shutil
import threading

from nbexec.backends.base import JobSpec, Status
from nbexec.backends.htcondor import description, events
from nbexec.states import JobState
from nbexec.store import JobFolder, Meta, code_copies, files
from nbexec.store.sections import RemoteFolder
from nbexec.store.sync import fetch, mirror, outputs, replicas
from nbexec.store.sync.mirror import Receiver
from nbexec.system import user_files
from nbexec.worker import launch_script

STREAM_FD = 3  # on the node: the job's real stdout, which HTCondor streams back
RESULT = "result"
_NOTE = "htcondor.json"
_SPARE_DISK = 1 << 30
# A file that is named for transfer and never written would put the job on hold.
_PROLOGUE = f"""\
: >{RESULT}; echo; exec {STREAM_FD}>&1 >&2
nbexec_scratch=$PWD
chmod -R go-rwx store && tar xzf code.tar.gz || exit 78
"""
_ENTRY = '"$nbexec_scratch/nbexec/boot.py" nbexec.backends.htcondor.node'


class Launch:
    """The node sees the job's folder, on a shared file system. Compare `Transfer`."""

    def __init__(self, folder: JobFolder, name: str) -> None:
        self.folder = folder
        self.name = name
        self.log = folder.file(f"{name}.log")

    def prepare(self, spec: JobSpec) -> None:
        # HTCondor would empty the log at each start.
        script = f"exec >>{shlex.quote(str(spec.log))} 2>&1\nexec {shlex.join(spec.argv)}\n"
        files.publish(self.folder.file("htcondor.sh"), [os.fsencode(script)])
        files.append(self.log)
        files.publish(self.folder.file(_NOTE), [files.encode({"name": self.name})])

    def commands(self) -> dict[str, str]:
        return {
            "should_transfer_files": "NO",  # the default depends on the machine that the job lands on
            "initialdir": f"{description.literal(self.folder.store.jobs_path)}/{description.JOB_ID}",
            "arguments": "htcondor.sh",
            "log": os.path.basename(self.log),
        }

    def events(self) -> dict[str, list[events.Event]]:
        return events.parse(files.read_text(self.log))

    def status(self, native_id: str) -> Status:
        return events.replay(self.events().get(native_id, ()))

    def may_have_run(self) -> bool:
        return self.folder.scan().started

    def finish(self) -> None:
        """HTCondor is done with it."""


class Transfer(Launch):
    """The node gets a store of its own with this one job, and reports as an agent behind `host` does.

    With `outside`, the sandbox is in that folder, since the job's owner cannot enter the store.
    """

    def __init__(self, folder: JobFolder, name: str, outside: str | None = None) -> None:
        super().__init__(folder, name)
        self.outside = outside
        self.sandbox = self._sandbox_of(folder.id)
        self._receiver = Receiver(folder.store)
        self._positions: dict[str, int] = {}
        self._lock = threading.RLock()

    def _sandbox_of(self, job_id: str) -> str:
        if self.outside:
            return f"{self.outside}/nbexec-{self.name}-{job_id}"
        return f"{self.folder.store.jobs_path}/{job_id}/{self.name}"

    def prepare(self, spec: JobSpec, owner: pwd.struct_passwd | None = None) -> None:
        folder, store = self.folder, self.folder.store
        record, env = folder.record, folder.read_environment()
        if description.transfers_files(spec.native):
            record = dataclasses.replace(record, cwd=record.options.get("workdir", ""))
            fetch.note_destination(folder, folder.workdir)
            if record.replica.has_own_folder:
                os.makedirs(folder.workdir, 0o700, exist_ok=True)
                inherits = [each.id for each in outputs.inherited(folder)]
                remote = RemoteFolder(folder=record.replica.home, inherits=inherits)
                record = dataclasses.replace(record, meta=record.meta | Meta(remote=remote))
        else:  # it still runs in the kernel's folder
            record = dataclasses.replace(record, options={**record.options, "fetch": []})
        record = dataclasses.replace(record, meta=record.meta | Meta(transferred=True))
        env = env._replace(kernel={k: v for k, v in env.kernel.items() if k not in ("HOME", "NBEXEC_HOME")})
        flags = spec.argv[spec.argv.index(folder.path) + 1 :]
        arguments = f'set -- "$PWD/store/jobs/{folder.id}" {shlex.join(flags)}\n'
        script = _PROLOGUE + arguments + launch_script.script(record, env, entry=_ENTRY)
        files.publish(folder.file(_NOTE), [files.encode({"name": self.name, "outside": self.outside})])
        os.mkdir(self.sandbox, 0o700)
        replicas.export(folder, record, f"{self.sandbox}/store", link=owner is None)
        files.write_new(f"{self.sandbox}/run.sh", [os.fsencode(script)])
        code = store.blobs.path(store.blobs.put(code_copies.archive()))
        replicas.link_or_copy(code, f"{self.sandbox}/code.tar.gz", link=owner is None)
        if owner:  # from the inside out, so that it can touch nothing before the end
            for parent, _, names in os.walk(self.sandbox, topdown=False):
                for path in (*(f"{parent}/{name}" for name in names), parent):
                    os.chown(path, owner.pw_uid, owner.pw_gid)

    def commands(self) -> dict[str, str]:
        sandbox = description.literal(self._sandbox_of("\0")).replace("\0", description.JOB_ID)
        inputs = sum(map(os.path.getsize, user_files.under(f"{self.sandbox}/store")))
        return {
            "should_transfer_files": "YES",
            "when_to_transfer_output": "ON_EXIT",
            "initialdir": sandbox,
            "arguments": "run.sh",
            "transfer_input_files": "run.sh, code.tar.gz, store",
            "transfer_output_files": RESULT,
            "request_disk": f"{(3 * inputs + _SPARE_DISK) >> 20}MB",
            "output": "stream",
            "stream_output": "true",
            "error": "launch.log",
            "log": "events.log",
        }

    def events(self) -> dict[str, list[events.Event]]:
        # In this order, since `finish` keeps the log before it removes the sandbox.
        live = files.read_text(f"{self.sandbox}/events.log")
        return events.parse(files.read_text(self.log) + live)

    def status(self, native_id: str) -> Status:
        """Also bring in what the job has sent: all of it, before saying that the job has ended."""
        with self._lock:
            status = super().status(native_id)
            if status.state and status.state.final:
                self.finish()
            elif status.state is not JobState.QUEUED:
                self._receive("stream")
            return status

    def may_have_run(self) -> bool:
        return True  # its word of that may not have got through

    def finish(self) -> None:
        with self._lock:
            if not os.path.isdir(self.sandbox):
                return
            if self.folder.exists():
                said = files.read_text(f"{self.sandbox}/launch.log")
                if said not in self.folder.read_launch_log():
                    files.append(self.folder.launch_log, said.encode())
                self._receive("stream")
                self._receive(RESULT)
                if log := files.read_text(f"{self.sandbox}/events.log"):
                    files.append(self.log, log.encode())
            self._receiver.close()
            with contextlib.suppress(OSError):  # so that no reader sees it half gone
                os.rename(self.sandbox, f"{self.sandbox}.over")
            shutil.rmtree(f"{self.sandbox}.over", ignore_errors=True)

    def _receive(self, name: str) -> None:
        try:
            fd = os.open(f"{self.sandbox}/{name}", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except FileNotFoundError:
            return
        with open(fd, "rb") as file:
            file.seek(self._positions.get(name, 0))
            try:
                while True:
                    message = None
                    with contextlib.suppress(ValueError, TypeError, KeyError):  # a site's wrapper may print
                        if (message := mirror.read_message(file)) is None:
                            return
                    if message:
                        self._receiver.apply(*message)
                    self._positions[name] = file.tell()
            except BaseException:  # say, a full disk: the next look starts over
                self._positions.clear()
                self._receiver.close()
                raise


def remove_remnants(outside: str, owner: pwd.struct_passwd) -> None:
    """HTCondor makes a sandbox anew to log a removal that comes after `finish`."""
    for path in glob.glob(f"{outside}/nbexec-htcondor-*"):
        with contextlib.suppress(OSError):
            if os.lstat(path).st_uid == owner.pw_uid and os.listdir(path) == ["events.log"]:
                shutil.rmtree(path)


def latest(folder: JobFolder) -> Launch | None:
    if (note := files.read_note(folder.file(_NOTE))) is None:
        return None
    if "outside" in note:
        return Transfer(folder, note["name"], note["outside"])
    return Launch(folder, note["name"])
