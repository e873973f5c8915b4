import json
from dataclasses import dataclass

import pytest

from leanstep.cli.isolation import preload
from leanstep.cli.main import main


@dataclass
class Run:
    code: int
    out: str
    err: str

    @property
    def report(self):
        assert self.code in (0, 1), self.err
        return json.loads(self.out)

    @property
    def error(self):
        assert self.code == 2, self.out
        assert "Traceback" not in self.err
        return self.err


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Runs `leanstep ARGUMENTS` in an empty folder."""
    monkeypatch.chdir(tmp_path)
    preload(["torch._dynamo", "leanstep.cli.jobs"])

    def run(*arguments):
        capfd.readouterr()
        code = main([str(argument) for argument in arguments])
        return Run(code, *capfd.readouterr())

    return run
