import pytest

from opkernels.cli import main


@pytest.fixture
def run(capsys):
    def command(*arguments):
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return command
