import json
import re
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nbexec
from nbexec.configuration import config, options
from nbexec.system import units
from tests.support.properties import seeded

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("text", ["4G", "4GB", "4 GiB", "4g", "4096M", " 4.0gb ", "4194304k"])
def test_sizes(text):
    assert config.resolve({"mem": text}).mem == 4 << 30


@pytest.mark.parametrize(
    "text",
    ["90m", "90min", "1h30m", "1h 30m", "1.5h", "5400s", "01:30:00", "1:30:00", "0-01:30:00", "90 minutes"],
)
def test_times(text):
    assert config.resolve({"time": text}).time == config.resolve({"time": timedelta(minutes=90)}).time == 5400


@seeded
@given(st.integers(0, 99), st.integers(0, 23), st.integers(0, 59), st.integers(0, 59))
def test_every_spelling_of_a_time_agrees(d, h, m, s):
    seconds = timedelta(days=d, hours=h, minutes=m, seconds=s).total_seconds()
    assert (
        units.parse_duration(f"{d}-{h:02}:{m:02}:{s:02}")
        == units.parse_duration(f"{d}d{h}h{m}m{s}s")
        == seconds
    )
    assert units.parse_duration(units.format_duration(seconds)) == pytest.approx(seconds, rel=0.05)


@seeded
@given(st.integers(1, 8000), st.sampled_from("kmgt"), st.sampled_from(["", "b", "ib"]), st.booleans())
def test_every_spelling_of_a_size_is_binary(number, unit, suffix, formal):
    text = f"{number} {unit}{suffix}".upper() if formal else f"{number}{unit}{suffix}"
    assert units.parse_size(text) == number << 10 * (1 + "kmgt".index(unit))


@seeded
@given(st.integers(1, 1 << 50))
def test_a_printed_size_reads_back(size):
    assert units.parse_size(units.format_size(size)) == pytest.approx(size, rel=0.05)


@seeded
@given(st.text("0123456789.:- kmgbishd٣²e", max_size=12), st.sampled_from(["mem", "time", "cpus"]))
def test_any_text_is_read_or_clearly_refused(text, key):
    try:
        assert getattr(config.resolve({key: text}), key) > 0
    except nbexec.SubmitError as error:
        assert repr(key) in str(error)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"mem": 4}, "'4G' or '4M'"),
        ({"time": 30}, "'30s', '30m' or '30h'"),
        ({"time": "30:00"}, "ambiguous.*00:30:00.*30:00:00"),
        ({"time": "0s"}, "above zero"),
        ({"cpus": 1.5}, "whole number"),
        ({"cpus": True}, "whole number"),
        ({"cpu": 1}, "Did you mean 'cpus'"),
        ({"max_workers": 1}, "Did you mean 'limit'"),
        ({"name": "a\n#SBATCH --x"}, "newline"),
        ({"env": ["A"]}, "A=VALUE"),
        ({"env": {"A B": "1"}}, "not a variable name"),
        ({"host": "-oProxyCommand=x"}, "not a host"),
    ],
)
def test_bad_options(options, says):
    with pytest.raises(nbexec.SubmitError, match=says):
        config.resolve(options)


def test_later_wins(tmp_path, monkeypatch):
    user = tmp_path / "config" / "nbexec" / "config.toml"
    user.parent.mkdir(parents=True)
    user.write_text('backend = "a"\ncpus = 1\ngpus = 1\nretries = 1\nenv = {A = "user", B = "user"}')
    Path("nbexec.toml").write_text('backend = "b"\ngpus = 2\nretries = 2\n[env]\nB = "project"')
    assert config.resolve({}).backend == "b"
    monkeypatch.setenv("NBEXEC_BACKEND", "c")
    assert config.resolve({}).backend == "c"
    nbexec.configure(backend="d", retries=3, wait=False)
    monkeypatch.chdir(tmp_path)
    got = config.resolve({"env": ["C=flag"]})
    assert (got.backend, got.cpus, got.gpus, got.retries, config.wait_default()) == ("d", 1, 2, 3, False)
    assert got.env == {"A": "user", "B": "project", "C": "flag"}
    nbexec.configure(retries=None)
    assert config.resolve({"backend": "e"}).retries == 2
    with pytest.raises(nbexec.SubmitError, match="cannot be a default"):
        nbexec.configure(hold=True)


def test_a_profile_beats_defaults_and_loses_to_flags():
    Path("nbexec.toml").write_text(
        'cpus = 2\n[profiles.gpu]\nbackend = "slurm"\npartition = "gpu"\ncpus = 8\ngpus = 1'
    )
    got = config.resolve({"backend": "gpu", "gpus": 4})
    assert (got.backend, got.queue, got.cpus, got.gpus) == ("slurm", "gpu", 8, 4)


@pytest.mark.slow
def test_a_schedulers_defaults_do_not_follow_a_job_to_another_backend():
    nbexec.configure(backend="slurm", queue="gpu", time="1h")
    assert config.resolve({"backend": "slurm"}).queue == "gpu"
    job = nbexec.Executor(backend="local").submit(abs, -1)
    assert job.result() == 1 and job.as_dict()["resources"]["time"] == 3600


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(encoding):
    Path("nbexec.toml").write_bytes('# é\r\n[profiles.mine]\r\nenv = {A = "é"}\r\n'.encode(encoding))
    assert config.resolve({"backend": "mine"}).env == {"A": "é"}


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('bakend = "x"', "'bakend'. Did you mean 'backend'"),
        ("[profile.gpu]\ngpus = 1", "Did you mean 'profiles'"),
        ('[profiles.gpu]\nqeue = "x"', r"\[profiles.gpu\].*Did you mean 'queue'"),
        ("mem = 4G", "not valid TOML.*line 1"),
        ("[profiles.slurm]", "name of a backend"),
        ("profiles = 3", "must hold tables"),
        ("env = " + "[" * 5000 + "]" * 5000, "nests too deeply"),
        ("#" * (2 << 20), "over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named(text, says):
    Path("nbexec.toml").write_text(text)
    with pytest.raises(nbexec.SubmitError, match=re.escape(str(Path("nbexec.toml").resolve())) + ".*" + says):
        nbexec.submit(abs, 1)


# Each example writes the files anew, so they can share a folder.
in_one_folder = settings(seeded, suppress_health_check=[HealthCheck.function_scoped_fixture])
KEYS = [*options.PARSERS, "wait", "grace", "keep_size", "profiles", "a", ""]
scalars = st.sampled_from(['"a"', '"4G"', '"1h"', '""', '"A=1"', "0", "2", "-1", "1.5", "inf", "nan", "true"])
toml_values = st.recursive(
    scalars | st.just("2026-01-02"),
    lambda inner: (
        st.lists(inner, max_size=2).map(lambda items: f"[{', '.join(items)}]")
        | st.builds("{{{!r} = {}}}".format, st.sampled_from(KEYS), inner)
    ),
    max_leaves=3,
)
toml_lines = st.builds("{!r} = {}".format, st.sampled_from(KEYS), toml_values) | st.just("[profiles.a]")


def write_config(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    config._files.clear()  # a rewrite within one tick of the clock would pass for the same file


@settings(in_one_folder, max_examples=500)
@given(st.lists(toml_lines, max_size=3).map(lambda lines: "\n".join(lines).encode()) | st.binary(max_size=20))
def test_any_file_is_read_or_refused_by_name(data):
    write_config(Path("nbexec.toml"), data)
    try:
        assert isinstance(config.resolve({"backend": "a"}).backend, str) and config.settings().grace >= 0
    except nbexec.SubmitError as error:
        assert "nbexec.toml" in str(error) or "circle" in str(error)


layers = st.fixed_dictionaries(
    {},
    optional={
        "cpus": st.integers(1, 9),
        "queue": st.text("a#=\"'\\é", min_size=1),
        "env": st.dictionaries(st.sampled_from("AB"), st.text("a#=\"'\\é \n")),
    },
)


@in_one_folder
@given(layers, layers, layers, layers)
def test_the_latest_layer_wins_and_variables_merge(tmp_path, user, project, profile, flags):
    def toml(layer):
        flat = {key: value for key, value in layer.items() if key != "env"}
        flat |= {f"env.{name}": value for name, value in layer.get("env", {}).items()}
        return "".join(f"{key} = {json.dumps(value)}\n" for key, value in flat.items())

    write_config(tmp_path / "config/nbexec/config.toml", toml(user).encode())
    write_config(Path("nbexec.toml"), f"{toml(project)}[profiles.a]\n{toml(profile)}".encode())
    got, latest = config.resolve({"backend": "a", **flags}), user | project | profile | flags
    assert (got.cpus, got.queue) == (latest.get("cpus"), latest.get("queue"))
    ordered = (user, project, profile, flags)
    assert got.env == {name: value for layer in ordered for name, value in layer.get("env", {}).items()}


def test_no_file_can_declare_a_store_trusted():
    Path("nbexec.toml").write_text("trust_store = true")
    with pytest.raises(nbexec.SubmitError, match="Unknown option 'trust_store'"):
        nbexec.submit(abs, 1)


def test_a_table_of_profiles_may_have_capitals(store_dir):
    Path("nbexec.toml").write_text("[Profiles.mine]\ncpus = 3\n[profiles.other]\ncpus = 2")
    assert [config.resolve({"backend": name}).cpus for name in ("mine", "other")] == [3, 2]
