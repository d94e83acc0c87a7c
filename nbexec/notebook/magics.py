"""Defines `%%submit`, `%%everywhere` and `%jobs`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
from typing import Any

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from nbexec.client import lookup, questions, rank_logs
from nbexec.client.group import JobGroup, handles_of, jobs_of
from nbexec.client.handle import handle_of
from nbexec.client.job import Job
from nbexec.client.search import listed_id, listed_name
from nbexec.errors import NbexecError, OptionError, suggest
from nbexec.notebook import attaching, debugging, flags, picking_up, present, submitting, waits
from nbexec.notebook.session import Session, title_of
from nbexec.notebook.why import explain
from nbexec.pilot.pilot import backend_names
from nbexec.resident.resident import Resident, residents
from nbexec.states import JobState
from nbexec.store import current_store, job_kinds

VERBS = (
    "wait",
    "cancel",
    "hold",
    "release",
    "logs",
    "attach",
    "resume",
    "why",
    "stop",
    "peek",
    "stack",
    "debug",
)
_HELP = ("-h", "--help")
_OTHER_TOOLS = dict.fromkeys(("kill", "rm", "abort"), "cancel") | {"interrupt": "stop", "pdb": "debug"}
_NAME_AND_REST = re.compile(r"""("[^"]*"|'[^']*'|\{[^}]*\}|\S+)\s+(.+)""", re.S)
_LONGEST_LOG = 500_000  # Jupyter's server drops much more than this


@magics_class
class JobMagics(Magics):
    def __init__(self, session: Session) -> None:
        super().__init__(session.shell)
        self._session = session

    @no_var_expand
    @cell_magic
    def everywhere(self, line: str, cell: str) -> None:
        """Run this cell here now, and again at the start of each later job.

        It is for what cannot be pickled: connections, writers, compiled models, and settings
        that a library hides. A job uses its own objects from this cell, and none is sent.
        Running the cell again replaces its earlier version. It takes no options.
        """
        if line.strip():
            raise OptionError(
                f"%%everywhere takes no options, but got {line.strip()!r}. The cell did not run."
            )
        # A cell that starts with the magic does not get here: see `everywhere.strip_magic`.
        self._session.shell.run_cell(f"%%everywhere\n{cell}").raise_error()

    @no_var_expand
    @cell_magic
    def nowait(self, line: str, cell: str) -> None:
        """Run this cell here, now, on the variables and files as they stand, and wait for no job.

        It is for looking at a model or a log while a job is at work on it. It takes no options.
        """
        if line.strip():
            raise OptionError(f"%%nowait takes no options, but got {line.strip()!r}. The cell did not run.")
        self._session.shell.run_cell(f"%%nowait\n{cell}").raise_error()  # as for `everywhere`

    @no_var_expand
    @cell_magic
    def submit(self, line: str, cell: str) -> None:
        """Run this cell as a job. Its variables come back as if it had run here.

        The kernel stays free. A plain cell that needs the job's variables waits for it,
        and a submitted one becomes a dependent job. `%jobs` lists and controls jobs.

        Where and with what
          -n, --name NAME     a label for cards, --after, get_job and the scheduler's queue
          -b, --backend NAME  local (the default), slurm, sge, htcondor, psij:EXECUTOR, dask,
                              a profile from the config file, or a pilot's name
          --cpus N  --gpus N
          --mem 4G            also 4GB, 4 GiB, 4096M. With steps, as in 2G,8G,32G, a job that
                              runs out starts again with the next
          --time 2h           also 90s, 30m, 1h30m, 01:30:00, 1-12:00:00; or steps, as in 1h,4h
          --queue Q           also --partition
          --account A
          --env K=V           an environment variable (may repeat)
          --setup CMD         a shell line to run before Python (may repeat)
          --native K=V        a scheduler's own option (may repeat)
          --python PATH       another interpreter
          --container IMAGE   run in this Apptainer or Singularity image
          --workdir DIR       another working folder
          --host ALIAS        another machine, from your ssh config
          --sync              build there, once, an environment like this kernel's
          --ship PATH         send this file, folder or pattern too (may repeat)
          --fetch PATH        copy this back from the other machine (may repeat)
          --on NAME           run in the resident of that name, a process that stays and
                              keeps its variables. The first use starts it
          --idle 30m          with --on: end it after this long with nothing to do, or never

        Several processes
          --ranks N           N processes run the cell together, as under torchrun. Rank 0's
                              variables come back. --cpus is then for each rank
          --nodes N           spread them evenly over N nodes, each with --mem and --gpus.
                              Without --ranks, there is one for each GPU, or for each node
          --mpi KIND          start them as one MPI world: pmix or pmi2
          --gather a,b        these come back as lists, with a value from each rank

        Variables
          -i, --in a,b        send these too: names reached through eval or globals()
          -o, --out x,y       bring back only these, and claim only these
          --readonly a,b      the cell only reads these, so nothing need wait for them

        When and how often
          --after NAME        start after that job succeeded (may repeat)
          --hold              start only on `%jobs release`
          --wait, --no-wait   block as a plain cell does; the default under nbconvert
                              and papermill
          --dry-run           show what would be sent and claimed, and submit nothing
          --retries N         run again if killed, lost, preempted or out of time
          --cache             reuse an earlier result when all that its job used is the same
          --refresh           with --cache: run anyway, and let later runs hit on this one
          --each lr=rates     one job per item; each new value comes back as a list.
                              Repeated, it sweeps the product, last flag fastest.
                              --each lr,depth=pairs unpacks each item
          --limit N           at most N jobs of the sweep at once
          --keep-going        with --each: a failed item gives None, and later cells go on
          --notify URL        tell this Apprise address when the job or the sweep ends (may repeat)

        On Slurm, #SBATCH lines at the top of the cell are options too. Flags outrank them.
        $name and {expr} expand in each argument, but not in --setup, --each or the body.
        A # comment may end the line.

            %%submit -n fit -b slurm --gpus 1 --time 2h
            model.fit(X, y)
        """
        if line.strip() in _HELP:
            print(inspect.getdoc(JobMagics.submit))
        else:
            submitting.submit_cell(self._session, line, cell)

    @no_var_expand
    @line_magic
    def jobs(self, line: str) -> Any:
        """Show the dashboard, or act on a job or sweep, given by name or id.

        %jobs                 the dashboard
        %jobs wait            wait for all of this kernel's jobs
        %jobs wait NAME       wait for one, and raise if it did not succeed
        %jobs stop NAME       interrupt it; a cell's variables come back as they stand
        %jobs cancel NAME     end it, and the jobs that wait for it
        %jobs peek NAME EXPR  the value of an expression in the running job
        %jobs stack NAME      where the running job is
        %jobs debug NAME      the debugger, on its failure or at its breakpoint()
        %jobs hold NAME       keep it from starting
        %jobs release NAME    let it start
        %jobs logs NAME       what it has printed
        %jobs attach NAME     show its card, and bring a cell's variables into this kernel
        %jobs resume          bring back what this notebook's submitted cells made, and
                              from now on let an unchanged cell take its earlier job
        %jobs why NAME        which job made that variable, from what, and what has changed since

        `cancel` and `attach` also take a resident's name.
        """
        session = self._session
        if line.split()[:1] == ["peek"]:
            return self._peek(line.strip().removeprefix("peek").strip())
        verb, *words = [flags.expand(word, session.table.namespace) for word in flags.split(line)] or [""]
        if verb in _HELP:
            print(inspect.getdoc(JobMagics.jobs))
        elif not verb:
            present.dashboard(functools.partial(attaching.attach, session))
        elif verb == "why":
            explain(session, words)
        elif verb not in VERBS:
            hint = suggest(_OTHER_TOOLS.get(verb, verb), VERBS)
            hint = " `%jobs` alone lists them." if verb in ("ls", "list", "status", "show") else hint
            raise OptionError(f"Unknown action {verb!r}.{hint} Choose from: {', '.join(VERBS)}.")
        elif verb == "resume":
            if words:
                raise OptionError("`%jobs resume` takes no name. For one job, use `%jobs attach NAME`.")
            picking_up.resume(session)
        elif words:
            for target in _targets(words):
                getattr(self, f"_{verb}")(target)
        elif verb == "wait":
            self._wait_for_all()
        else:
            raise OptionError(f"Say which job, as in `%jobs {verb} NAME`. `%jobs` lists them.")
        return None

    def _peek(self, line: str) -> Any:
        """Send an expression to the job as it was typed, since it is Python."""
        if not (parts := _NAME_AND_REST.fullmatch(line)):
            raise OptionError("Give a job and an expression, as in `%jobs peek NAME losses[-5:]`.")
        job = lookup.get_job(flags.expand(flags.split(parts[1])[0], self._session.table.namespace))
        return job.peek(parts[2])

    def _stack(self, target: Job | JobGroup) -> None:
        print(questions.stacks(handles_of(target)))

    def _debug(self, target: Job | JobGroup) -> None:
        debugging.debug(self._session.shell, target)

    def _stop(self, target: Job | JobGroup) -> None:
        title, running = title_of(target), [job for job in jobs_of(target) if not job.done()]
        if not running:
            print(f"Nothing to stop: {title} had ended.")
        elif not target.stop():
            why = next((job.reason for job in running if not job.done()), "")
            print(f"Interrupted {title}. It has not ended yet{f': {why}' if why else ''}.")
        elif any(job.cancelled() for job in running):
            print(f"Stopped {title}.")
        else:
            print(f"Interrupted {title}, which then ended: {running[0].state}.")

    def _until_done(self, jobs: list[Job], what: str) -> None:
        stops = waits.StopWatch()
        stops.add(map(handle_of, jobs))
        try:
            with waits.Notice() as notice:
                why, text = f"This cell waits for {what}", f"Waiting for {what}."
                while not waits.until_done(jobs, why, text, notice, self._session.narrow_claims):
                    pass
        except KeyboardInterrupt:
            raise waits.stopped() from None
        waited_for = {job.id for job in jobs}
        for submission in self._session.table.pending:
            is_waited_for = all(job.id in waited_for for job in jobs_of(submission.target))
            (self._session.take_in if is_waited_for else self._session.collect)(submission)
        self._session.announce()
        stops.check()

    def _wait_for_all(self) -> None:
        table, own = self._session.table, current_store().client_id
        jobs = [job for each in table.pending if not each.superseded for job in jobs_of(each.target)]
        dropped = {job.id for each in table.pending if each.superseded for job in jobs_of(each.target)}
        unfinished = [job for job in lookup.jobs() if not job.done() and job.id not in dropped]
        jobs += [job for job in unfinished if handle_of(job).record.client == own]
        self._until_done(list(dict.fromkeys(jobs)), "this kernel's jobs")
        # As the last cell of a run with no user, this is the one chance for a failure to show.
        failed = [s for s in table.failures if any(job.state is JobState.FAILED for job in jobs_of(s.target))]
        if failed:
            table.acknowledge(failed)
            raise waits.failure(failed[0])

    def _wait(self, target: Job | JobGroup) -> None:
        self._until_done(list(jobs_of(target)), title_of(target))
        if bad := next((job for job in jobs_of(target) if not handle_of(job).folder.lets_others_go), None):
            self._session.table.acknowledge([s for s in self._session.table.failures if s.target is target])
            raise waits.explain(bad)

    def _cancel(self, target: Job | JobGroup) -> None:
        title, ended = title_of(target), all(job.done() for job in jobs_of(target))
        target.cancel()
        if not ended and isinstance(resident := lookup.as_seen(target), Resident):
            print(f"Released the resident {resident.name!r}: {resident.reason}.")
            self._session.collect()
            self._session.announce()
        else:
            print(f"Nothing to cancel: {title} had ended." if ended else f"Cancelled {title}.")

    def _hold(self, target: Job | JobGroup) -> None:
        jobs = jobs_of(target)
        unstarted = [job for job in jobs if job.state in (JobState.WAITING, JobState.QUEUED, JobState.HELD)]
        for job in unstarted or jobs[:1]:  # which then says why it cannot be held
            job.hold()
        print(f"Held {title_of(target)}.")

    def _release(self, target: Job | JobGroup) -> None:
        target.release()
        print(f"Released {title_of(target)}.")

    def _logs(self, target: Job | JobGroup) -> None:
        jobs = jobs_of(target)
        room = max(_LONGEST_LOG // len(jobs), 200)
        for job in jobs:
            if isinstance(target, JobGroup):
                print(f"--- {job.name} ({job.state})", flush=True)
            outcome = handle_of(job).outcome
            trace = outcome.error["traceback"] if outcome and outcome.error else ""
            for stream, text in ((sys.stdout, job.stdout), (sys.stderr, job.stderr + trace)):
                lead = f"[The start is left out. All of it is in {job.folder}.]\n" if len(text) > room else ""
                print(lead + text[-room:], end="", file=stream, flush=True)
            if others := rank_logs.of_others(handle_of(job).folder):
                print(others[-room:], flush=True)

    def _attach(self, target: Job | JobGroup) -> None:
        attaching.attach(self._session, target)


@no_var_expand
def misplaced(line: str) -> None:
    """IPython takes a `%%submit` that is not on its cell's first line for this line magic."""
    raise OptionError("%%submit must be the cell's first line, above any comment. Nothing was submitted.")


def _targets(words: list[str]) -> list[Job | JobGroup]:
    """Several words are one name with spaces in it, or else several names."""
    if len(words) > 1:
        with contextlib.suppress(NbexecError):
            return [lookup.find(" ".join(words))]
    return [lookup.find(word) for word in words]


def completions(line: str) -> list[str] | None:
    """Return what may come next on a line of one of our magics, or None to leave it to IPython."""
    *before, _ = f"{line}x".split()
    if before[:2] in (["%jobs", "why"], ["%jobs", "resume"]):
        return None
    if before[:1] == ["%jobs"]:
        return _job_names() if before[1:] else list(VERBS)
    flag = flags.FLAGS.get(before[-1])
    if flag == "after":
        return _job_names()
    if flag == "on":
        return sorted({each.name for each in residents()})
    if flag == "backend":
        return backend_names()
    return None if flag and flag not in flags.SWITCHES else list(flags.FLAGS)


def _job_names() -> list[str]:
    records = [each.record for each in current_store().folders() if not job_kinds.of(each.record).is_errand]
    names = {listed_id(record): listed_name(record) for record in records}
    return sorted({name if re.fullmatch(r"[\w.-]+", name) else job_id for job_id, name in names.items()})
