"""Runs the `tilewright` command in this process."""

from typer.testing import CliRunner

from tilewright.cli.main import app


def succeeds(*args):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def fails(*args):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 1, result.output
    return result.output
