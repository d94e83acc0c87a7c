"""Sums up one job for its card, as HTML and as a line of text."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any, NamedTuple

from nbexec.client import views
from nbexec.client.handle import JobHandle, handle_of
from nbexec.notebook.widgets import markup
from nbexec.objects.descriptions import in_words
from nbexec.states import Cause, JobState
from nbexec.store import JobFolder, JobRecord, gpus, job_kinds, layout, steps
from nbexec.store.attempt_files import RELEASED
from nbexec.store.requests import Phase
from nbexec.store.resident_files import ResidentFiles
from nbexec.store.sync import left, manifest
from nbexec.system.units import first_few, format_duration, format_size, shorten

_MOST_NAMES = 24
_LONGEST_CODE = 5000
_MARGIN = 1.5  # the next run may need a little more
_LEAST_MEMORY = 256 << 20
_LEAST_TIME_S = 300
_LEAST_RUN_S = 60.0  # a shorter job is mostly a trial, and its peak may have been missed


def clock(seconds: float) -> str:
    """Write whole seconds, so that a live card changes once a second."""
    return format_duration(int(max(seconds, 0)))


def state_word(state: str, reason: str) -> str:
    """Name a state as the user would. A resident is released, and that is no mishap."""
    return "released" if state == JobState.CANCELLED and reason.startswith(RELEASED) else str(state)


class Repeat(NamedTuple):
    """Says that a job runs old code. No kernel can see what the editor shows above its card by now."""

    text: str
    source: str

    @classmethod
    def of_cell(cls, earlier: str, record: JobRecord) -> Repeat:
        """Describe a cell that was submitted anew, on the kernel's present variables."""
        text = f"Runs job {earlier} again, with the cell's old code. If you have edited the cell, run it."
        return cls(text, record.meta.source)

    @classmethod
    def of_stored(cls, lead: str, record: JobRecord) -> Repeat:
        """Describe jobs that were made from the stored inputs of others."""
        if job_kinds.of(record).has_variables:
            advice = "If you have edited the cell, or a function or variable that it uses, run the cell."
        else:
            advice = f"If you have changed `{record.label}` or what it uses, submit it anew."
        return cls(f"{lead}, with the old code and inputs. {advice}", record.meta.source)

    def html(self) -> str:
        code = markup.pre(shorten(self.source.strip("\n"), _LONGEST_CODE))
        folded = f"<details><summary>the old code</summary>{code}</details>" if self.source else ""
        return markup.callout(escape(self.text) + folded)


def swept_values(record: JobRecord) -> str:
    """Say what an item of a sweep was given, as in `lr=0.1, depth=3`."""
    if not record.group:
        return ""
    inputs = record.meta.inputs
    names = record.meta.swept if job_kinds.of(record).has_variables else inputs
    return ", ".join(f"{name}={shorten(in_words(inputs[name]), 80)}" for name in names if name in inputs)


@dataclass
class Remarks:
    """Remarks are what the kernel knows of a job and its folder does not."""

    returned: Sequence[str] = ()
    stayed: Sequence[str] = ()
    place: str = "on the resident"  # where those stayed
    missing: Mapping[str, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    repeats: Repeat | None = None
    problem: str = ""  # what went wrong with the last click
    cards: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)  # those that show them

    def _names(self) -> dict[str, Sequence[str]]:
        lists = {"came back": self.returned, f"stayed {self.place}": self.stayed}
        return {words: names for words, names in lists.items() if names}

    def html(self) -> str:
        rows = [self.repeats.html()] if self.repeats else []
        for words, names in self._names().items():
            rows.append(_name_row(words, [*map(markup.code, names)]))
        rows += [
            markup.callout(f"{markup.code(name)} did not come back: {escape(why)}")
            for name, why in self.missing.items()
        ]
        rows += [markup.callout(escape(warning)) for warning in self.warnings]
        return "".join(rows) + (markup.callout(escape(self.problem), "failed") if self.problem else "")

    def troubles(self) -> list[str]:
        return [f"{name} did not come back: {why}" for name, why in self.missing.items()] + [*self.warnings]

    def lines(self) -> list[str]:
        names = (f"{words}: {', '.join(names)}" for words, names in self._names().items())
        return [*([self.repeats.text] if self.repeats else []), *names, *self.troubles()]


def left_files(folders: Iterable[JobFolder]) -> list[str]:
    """List the large files that these jobs, which have ended, have left on another machine."""
    found = [each for folder in folders if folder.record.replica.host for each in left.files_of(folder)]
    if not (
        shown := [
            f"{each.name} ({format_size(each.size)})" for each in found[:_MOST_NAMES] if each.is_awaited
        ]
    ):
        return []
    names = first_few(shown, _MOST_NAMES, total=len(found))
    return [f"left on {found[0].folder.record.replica.host}, until a cell names them: {names}"]


def why_not_cached(folders: Iterable[JobFolder]) -> list[str]:
    why = next(filter(None, map(views.cache_miss, folders)), None)
    return [f"Not from the cache: {why}."] if why else []


def what_went(folder: JobFolder) -> list[str]:
    """Say which files, and which variables of the environment, have gone to another machine."""
    meta, host = folder.record.meta, folder.record.replica.host
    if not host or folder.record.cached_from:
        return []
    ahead, later = meta.files, manifest.supplied(folder)
    files = sorted([*ahead.sent, *later], key=lambda name: not manifest.is_hidden(name))
    variables = meta.remote.variables
    lists = {
        "files": (files, ahead.count + len(later)),
        "variables of the environment": (variables, len(variables)),
    }
    return [
        f"{what} sent to {host}: {first_few(names, _MOST_NAMES, total=total)}"
        for what, (names, total) in lists.items()
        if names
    ]


def idle_gpus(usage: Mapping[str, Any]) -> list[str]:
    found = gpus.of_usage(usage)
    if not (idle := [gpu.idle for gpu in found if gpu.idle >= gpus.LONG_IDLE_S]):
        return []
    which = f"{len(idle)} of its {len(found)} GPUs" if found[1:] else "its GPU"
    minutes = format_duration(min(idle) // 60 * 60)
    return [f"It has left {which} idle for {minutes}. Sites cancel such jobs, and others wait for a GPU."]


def _name_row(words: str, parts: Sequence[str]) -> str:
    more = len(parts) - _MOST_NAMES
    rest = markup.muted(f" and {more} more") if more > 0 else ""
    return f"<div>{markup.muted(f'{words}:')} {' '.join(parts[:_MOST_NAMES])}{rest}</div>"


class JobView:
    """A view is one look at a job, a pilot or a resident. It asks no scheduler, and holds no result."""

    def __init__(self, subject: Any) -> None:
        handle = handle_of(subject)
        self.folder, self.record, self.stuck = handle.folder, handle.record, handle.stuck
        self.state = JobState(subject.state)
        self.reason: str = subject.reason or ""
        self.native_id: str | None = subject.native_id
        self.kind = job_kinds.of(self.record)
        self.allocation = subject.resources if self.kind is job_kinds.PILOT else None
        self.resident: dict[str, Any] | None = subject.as_dict() if self.kind.keeps_variables else None
        scan = self.folder.scan()
        self.attempt = scan.attempt
        self.limits = self.folder.allowance(self.attempt).options
        self.outcome = scan.outcome if self.state.final else None
        self.started, self.host = self.folder.when_and_where(scan._replace(outcome=self.outcome))
        self.usage: dict[str, Any] = {}
        if self.started and not self.outcome:
            self.usage = self.folder.read_usage(scan.attempt) or {}
        self.progress = self.folder.read_progress(scan.attempt) if scan.started else None
        self.needs_attention = handle.notice.phase in (
            Phase.PAUSED,
            Phase.UNYIELDING,
            Phase.DOOMED,
            Phase.STAYING,
        )
        exits = self.outcome.notes.exits if self.outcome else ()
        self.afterword = [f"`!{program}` exited with code {code}." for program, code in exits]
        self.afterword += filter(None, [usage_advice([handle]) if self.outcome else ""])
        self.afterword += idle_gpus(self.usage) if "gpus" in self.record.options else []
        self.afterword += left_files([self.folder] if self.outcome else [])
        self.afterword += [*why_not_cached([self.folder]), *what_went(self.folder)]
        self.repeats: Repeat | None = None
        if self.record.resubmits:
            self.repeats = Repeat.of_stored(f"Runs job {self.record.resubmits} again", self.record)
        self.until = self.outcome.ended if self.outcome else time.time()

    @property
    def can_hold(self) -> bool:
        idle = self.state in (JobState.WAITING, JobState.QUEUED)
        return idle and self.attempt == 1 and not self.kind.is_service

    def times(self) -> list[str]:
        if self.record.cached_from:
            return [f"from the cache (job {self.record.cached_from})"]
        waited = (self.started or self.until) - self.record.created
        if not self.started:
            return [f"after {clock(waited)}" if self.state.final else f"for {clock(waited)}"]
        ran = self.until - self.started
        words = [f"ran {format_duration(ran)}" if self.state.final else f"for {clock(ran)}"]
        if not self.state.final and (limit := self.limits.get("time")):
            words[0] += f" of {format_duration(limit)}"
        return [*words, f"queued {clock(waited)}"] if waited >= 1 and self.attempt == 1 else words

    def details(self) -> list[str]:
        options = self.limits
        where = f"{self.record.backend} {self.native_id or ''}".strip()
        if self.record.id in (self.native_id or ""):
            where = self.record.backend
        on_a_node = self.resident or (
            self.record.backend != "local" and not self.allocation and "resident" not in options
        )
        if host := self.record.replica.host or (on_a_node and self.host):
            where += f" on {host}"
        words = [*self.times(), where]
        if spread := layout.of(options):
            words.append(
                f"{spread.ranks} rank{'s' * (spread.ranks > 1)}"
                + f" on {spread.nodes} nodes" * (spread.nodes > 1)
            )
        if self.allocation is not None:
            return words + self._pilot_details(self.allocation)
        if self.resident and not self.state.final:
            words += self._resident_details(self.resident)
        if self.attempt > 1:
            words.append(f"attempt {self.attempt} of {self.record.retries + 1}")
            words += (
                f"{key} raised to {steps.shown({key: options[key]}, key)}"
                for key in steps.LIMITS.values()
                if options.get(key) != self.record.options.get(key)
            )
        if self.usage.get("cpu") is not None:
            words.append(f"CPU {self.usage['cpu']:.0%}")
        if memory := self.usage.get("memory"):
            limit = f" of {format_size(options['mem'] * options.get('nodes', 1))}" if "mem" in options else ""
            words.append(format_size(memory) + limit)
        if self.outcome and self.outcome.peak_memory and not self.record.cached_from:
            words.append(f"peak {format_size(self.outcome.peak_memory)}")
        return words + self._gpu_details()

    def _gpu_details(self) -> list[str]:
        """Give the mean use and the total memory of its GPUs: as they are now, or over the whole job."""
        if self.outcome:
            lead, figures = (
                "peak ",
                [(gpu["mean_use"], gpu["peak_memory"]) for gpu in self.outcome.notes.gpus],
            )
        else:
            lead, figures = "", [(gpu.use, gpu.memory) for gpu in gpus.of_usage(self.usage)]
        if not figures or self.record.cached_from:
            return []
        uses, sizes = zip(*figures, strict=True)
        use = "use unknown" if None in uses else f"{sum(uses) / len(uses):.0%}"
        memory = "" if None in sizes else f" ({lead}{format_size(sum(sizes))})"
        return [f"{f'{len(figures)} GPUs' if figures[1:] else 'GPU'} {use}{memory}"]

    @staticmethod
    def _resident_details(facts: Mapping[str, Any]) -> list[str]:
        left, idle, limit = facts["time_left"], facts["idle"], facts["idle_timeout"]
        words = [] if left is None else [f"{clock(left)} left"]
        if idle is not None:
            words.append(f"idle for {clock(idle)}" + (f" of {format_duration(limit)}" if limit else ""))
        return words

    def variables(self) -> list[tuple[str, str]]:
        """Return what a resident holds or has saved: each name, with its type and size."""
        if not self.resident:
            return []
        found = sorted((ResidentFiles(self.folder).shared() | self.resident["variables"]).items())
        return [
            (name, f"{each['type'].rpartition('.')[2]}, {format_size(each['size'])}") for name, each in found
        ]

    def _pilot_details(self, got: Mapping[str, Any]) -> list[str]:
        words = [self.record.meta.engine]
        if got["cores"]:
            gpus = f" and {got['gpus']} GPU{'s' * (got['gpus'] > 1)}" if got["gpus"] else ""
            hosts = shorten(", ".join(got["hosts"]), 60)
            words.append(f"{got['cores']} core{'s' * (got['cores'] > 1)}{gpus} on {hosts}")
        if (idle := self.record.meta.idle_timeout) and not self.state.final:
            words.append(f"ends after {format_duration(idle)} idle")
        return words

    def html(self, meter: RateMeter) -> str:
        kind = markup.muted(self.kind.name) if self.kind.is_service else ""
        details = markup.muted(" · ".join([*self.details(), f"id {self.record.id}"]))
        badge = markup.badge(self.state.value, state_word(self.state, self.reason))
        rows = [markup.heading(self.record.name, escape(swept_values(self.record)), kind, badge, details)]
        reason = shorten(markup.strip_ansi(self.reason), 600)
        if self.state is JobState.FAILED or (self.stuck and self.state is JobState.QUEUED):
            rows.append(markup.callout(escape(reason), "failed"))
        elif self.needs_attention:
            rows.append(markup.callout(escape(reason)))
        elif reason and (self.state is not JobState.DONE or self.resident):
            rows.append(f"<div>{escape(reason)}</div>")
        if self.repeats:
            rows.append(self.repeats.html())
        if variables := [
            f"{markup.code(name)} {markup.muted(f'({about})')}" for name, about in self.variables()
        ]:
            rows.append(_name_row("saved" if self.state.final else "holds", variables))
        if self.progress:
            rate = meter.rate(self.progress, self.started)
            rows.append(progress_html({"rate": rate, **self.progress}, self.state))
            if not self.state.final:
                rows += [progress_html(inner, self.state) for inner in self.progress.get("inner", ())]
        return "".join(rows) + "".join(f"<div>{escape(line)}</div>" for line in self.afterword)

    def line(self) -> str:
        state = state_word(self.state, self.reason)
        words = f"{self.record.name} ({self.record.id}): {state}, {', '.join(self.details())}"
        reason = shorten(self.reason.partition("\n")[0], 300)
        first = f"{words}: {reason}" if reason and self.state is not JobState.DONE else words
        lines = [first, *([self.repeats.text] if self.repeats else [])]
        if kept := ", ".join(f"{name} ({about})" for name, about in self.variables()):
            lines.append(f"{'saved' if self.state.final else 'holds'}: {kept}")
        return "\n  ".join([*lines, *self.afterword])

    def failure_text(self) -> str:
        """Explain a failure that the job could not show by itself."""
        if self.outcome is None or self.state is not JobState.FAILED:
            return ""
        if self.outcome.error and self.outcome.error.get("traceback"):
            return self.outcome.error["traceback"]
        launch = "" if self.outcome.cause is Cause.EXCEPTION else self.folder.read_launch_log(4000).strip()
        return "" if launch in self.reason else launch


class RateMeter:
    def __init__(self) -> None:
        self._seen: list[tuple[float, float]] = []

    def rate(self, progress: Mapping[str, Any], started: float | None) -> float | None:
        point = (progress.get("time") or time.time(), progress.get("done") or 0)
        if self._seen and point[1] < self._seen[-1][1]:
            self._seen.clear()
        if point not in self._seen[-1:]:
            self._seen = [*self._seen[-49:], point]
        # Once there are two points, a job that resumed from a checkpoint gets its true rate.
        first = self._seen[0] if len(self._seen) > 1 else (started or point[0], 0)
        return (point[1] - first[1]) / (point[0] - first[0]) if point[0] > first[0] else None


def count(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 or number == int(number) else f"{number:.3g}"


def progress_html(progress: Mapping[str, Any], state: JobState) -> str:
    done, total, rate = progress.get("done") or 0, progress.get("total"), progress.get("rate")
    unit = progress.get("unit") or "it"
    words = [f"{count(done)}/{count(total)}", f"{int(100 * done / total)}%"] if total else [count(done)]
    if rate and rate > 0 and not state.final:
        words.append(f"{count(rate)} {unit}/s" if rate >= 1 else f"{format_duration(1 / rate)}/{unit}")
        if total and done < total:
            words.append(f"{clock((total - done) / rate + 0.99)} left")
    text = escape(shorten(markup.strip_ansi(str(progress.get("text") or "")), 200))
    bar = markup.bar([(state.value, done / total)], words[0]) if total else ""
    return bar + markup.row([text, markup.muted(" · ".join(words))])


def usage_advice(jobs: Sequence[JobHandle]) -> str:
    """Say when a scheduler's jobs used far less than they asked for. A smaller request starts sooner.

    The jobs asked for the same. The advice fits the largest, and is given if it halves a request.
    """
    outcomes = [
        job.outcome for job in jobs if job.outcome and job.outcome.started and not job.outcome.notes.disturbed
    ]
    if not outcomes or len(outcomes) < len(jobs) or any(each.state is not JobState.DONE for each in outcomes):
        return ""
    record = jobs[0].record
    asked = record.options
    # A job that went on from a checkpoint did only a part of the work.
    is_part = any(each.attempt > 1 for each in outcomes) or jobs[0].folder.last_checkpoint(0)
    if (
        record.backend in ("local", "dask")
        or asked.keys() & {"pilot", "resident", "ranks", "nodes"}
        or job_kinds.of(record).is_service
        or is_part
    ):
        return ""
    seconds = [max(each.ended - (each.started or 0), 0.001) for each in outcomes]
    if max(seconds) < _LEAST_RUN_S:
        return ""
    work = [each.cpu_seconds or 0 for each in outcomes]
    used, fitting = [], []
    busy = max(cpu / wall for cpu, wall in zip(work, seconds, strict=True))
    if busy and (cpus := math.ceil(busy * 0.95)) * 2 <= asked.get("cpus", 0):
        used.append(f"{busy:.1f} of {asked['cpus']} CPUs")
        fitting.append(f"--cpus {cpus}")
    peak = max(each.peak_memory or 0 for each in outcomes)
    step = _LEAST_MEMORY if peak * _MARGIN < 1 << 30 else 1 << 30
    if peak and (memory := math.ceil(peak * _MARGIN / step) * step) * 2 <= asked.get("mem", 0):
        used.append(f"{format_size(peak)} of {format_size(asked['mem'])}")
        fitting.append(f"--mem {memory >> 30}G" if memory >= 1 << 30 else f"--mem {memory >> 20}M")
    if (limit := math.ceil(max(seconds) * _MARGIN / _LEAST_TIME_S) * _LEAST_TIME_S) * 2 <= asked.get(
        "time", 0
    ):
        used.append(f"{format_duration(max(seconds))} of {format_duration(asked['time'])}")
        fitting.append(f"--time {format_duration(limit)}")
    who = "No item used more than" if jobs[1:] else "It used"
    return f"{who} {', '.join(used)}. `{' '.join(fitting)}` would fit." if used else ""
