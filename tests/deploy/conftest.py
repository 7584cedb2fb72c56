import pytest

from laggard.cli.parser import build_parser, settings_of
from laggard.runtime.config.settings import FIELDS
from tests.deploy.files import KUBERNETES, instructions


@pytest.fixture
def settings(monkeypatch):
    """What a part makes of its image's environment, and of these."""

    def load(part, arguments, environment, config=KUBERNETES / "laggard"):
        pairs = [pair for word, rest in instructions(part) if word == "ENV" for pair in rest.split()]
        with monkeypatch.context() as patch:
            for name, value in (dict(pair.split("=") for pair in pairs) | environment).items():
                if name.startswith("LAGGARD_"):
                    assert name.removeprefix("LAGGARD_").lower() in FIELDS
                    patch.setenv(name, value)
            local = [word.replace("/etc/laggard", str(config)) for word in arguments]
            return settings_of(build_parser().parse_args(local))

    return load
