import pytest

from laggard.errors import LaggardError
from laggard.runtime.config.loading import load_settings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_outrank_the_environment_which_outranks_the_file(tmp_path, monkeypatch, encoding):
    config = tmp_path / "laggard.toml"
    config.write_text('port = 1\r\ngpu-hz = 2\r\nreplica = "file"\r\nlabels.zone = "ü"\r\n', encoding=encoding)
    monkeypatch.setenv("LAGGARD_REPLICA", "environment")
    monkeypatch.setenv("LAGGARD_PORT", "2")
    settings = load_settings({"port": 3, "replica": None}, str(config))
    assert (settings.port, settings.replica, settings.gpu_hz, settings.labels) == (3, "environment", 2, {"zone": "ü"})


def test_a_child_process_gets_the_same_settings(monkeypatch):
    settings = load_settings({"dashboard": False, "labels": {"a": "b,c=d"}, "gpu_hz": 0.5, "replica": "7"})
    for name, value in settings.as_environment().items():
        monkeypatch.setenv(name, value)
    assert load_settings({}) == settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prot = 1", "unknown setting 'prot'; did you mean 'port'"),
        ("port = 70000", "from 1 to 65535"),
        ("port = true", "from 1 to 65535"),
        ("gpu_hz = nan", "from 0 to 100"),
        ("data = 3", "text in quotes"),
        ("port = ", "not valid TOML .*line 1"),
        ("version = 2", "upgrade Laggard"),
        ("labels = [1]", "not a table"),
        ('tenant_header = "Authorization"', "keys are never stored"),
        ('clickhouse = "tcp://user:hunter2@db"', "^(?!.*hunter2).*not an HTTP URL"),
    ],
)
def test_a_wrong_setting_names_the_fix(tmp_path, text, message):
    (tmp_path / "laggard.toml").write_text(text + "\n")
    with pytest.raises(LaggardError, match=message):
        load_settings({}, str(tmp_path / "laggard.toml"))
