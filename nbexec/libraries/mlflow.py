"""MLflow: it forgets the active run in any other process, and would log to a new one there."""

from __future__ import annotations

import atexit
from typing import Any

from nbexec.job_context.standard_settings import switch


def _active_runs(mlflow: Any) -> list[bytes]:
    runs = mlflow.tracking.fluent._active_run_stack.get()
    return [run.to_proto().SerializeToString(deterministic=True) for run in runs]


def _set_active_runs(mlflow: Any, runs: list[bytes]) -> None:
    messages = map(mlflow.protos.service_pb2.Run.FromString, runs)
    active = [mlflow.ActiveRun(mlflow.entities.Run.from_proto(message)) for message in messages]
    mlflow.tracking.fluent._active_run_stack.set(active)


def in_job(mlflow: Any) -> None:
    """Let the notebook's run go on when the job ends."""
    atexit.unregister(mlflow.tracking.fluent._safe_end_run)


SETTING = switch(_active_runs, _set_active_runs, [])
NOT_CARRIED = r"mlflow\.tracking\.fluent\._active_run_stack"
