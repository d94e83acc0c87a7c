"""XGBoost: `set_config` keeps its values in compiled code."""

from __future__ import annotations

from nbexec.job_context.standard_settings import Setting

SETTING = Setting(
    lambda xgboost: {key: value for key, value in xgboost.get_config().items() if key != "nthread"},
    lambda xgboost, values: xgboost.set_config(
        **{k: values[k] for k in values.keys() & xgboost.get_config()}
    ),
)
