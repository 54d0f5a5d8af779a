import json

import pytest

from respool._cli.main import main


@pytest.fixture
def read(tmp_path):
    """Runs `respool report`, and returns its JSON."""

    def run(*arguments):
        assert main(["report", *map(str, arguments), "--json", str(tmp_path / "out.json")]) == 0
        return json.loads((tmp_path / "out.json").read_text())

    return run


@pytest.fixture
def refusal(tmp_path, capsys):
    """Gives `respool report` a file that it must refuse, and returns what follows the file's name in the message."""

    def run(contents, *flags):
        path = tmp_path / "input"
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        assert main(["report", str(path), *flags]) == 2
        message = capsys.readouterr().err
        assert message.startswith(f"respool: {path}:")
        return message.removeprefix(f"respool: {path}:")

    return run
