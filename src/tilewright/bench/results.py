"""The benchmarks' JSON file. Several runs on one kind of card can add up in it."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from tilewright.bench import output
from tilewright.bench.runner import FailedRow, Row

_EARLIER = "timed in an earlier run than ours"


@dataclass
class Results:
    setting: dict[str, Any]  # the card, mode, seed, versions and ceilings
    rows: list[Row] = field(default_factory=list)
    failures: list[FailedRow] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            document = json.loads(path.read_text())
            if (version := document.pop("version")) != output.JSON_VERSION:
                raise ValueError(f"its version is {version}, and this release reads {output.JSON_VERSION}")
            rows = [_row(stored) for stored in document.pop("rows")]
            failures = [FailedRow(**stored) for stored in document.pop("failures", [])]
            return cls({"card": document["card"]} | document, rows, failures)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is not a file of benchmark results: {reason}") from error

    @classmethod
    def resume(cls, path: Path, setting: dict[str, Any]) -> Self:
        """The file's results, if there is one. Raises if they were measured in another setting."""
        if not path.exists():
            return cls(setting)
        results = cls.read(path)
        theirs, ours = _comparable(results.setting), _comparable(setting)
        if differing := [key for key in ours if key in theirs and theirs[key] != ours[key]]:
            key = differing[0]
            raise ValueError(f"cannot add to {path}: its {key} is {theirs[key]}, and this run's is {ours[key]}")
        versions = results.setting.get("versions", {}) | setting.get("versions", {})
        results.setting = setting | results.setting | {"versions": versions}
        return results

    def find(self, group: str, name: str) -> Row | None:
        return next((row for row in self.rows if (row.group, row.name) == (group, name)), None)

    def add(self, result: Row | FailedRow) -> None:
        """A row takes the place of an earlier one, and of an earlier failure. A failure removes no figure."""
        self.failures = [x for x in self.failures if (x.group, x.name) != (result.group, result.name)]
        if isinstance(result, FailedRow):
            self.failures.append(result)
            return
        row = replace(result, peers_us=dict(result.peers_us), notes=dict(result.notes))
        if earlier := self.find(row.group, row.name):
            _keep_rivals(earlier, row)
            self.rows[self.rows.index(earlier)] = row
        else:
            self.rows.append(row)

    def write(self, path: Path) -> None:
        output.write_json(path, self.setting, self.rows, self.failures)


def _row(stored: dict[str, Any]) -> Row:
    row = Row(**{x.name: stored[x.name] for x in fields(Row) if x.name in stored})
    return replace(row, figures={name: (baseline, ours) for name, (baseline, ours) in row.figures.items()})


def _comparable(setting: dict[str, Any]) -> dict[str, Any]:
    versions = {f"version of {package}": number for package, number in setting.get("versions", {}).items()}
    return {key: setting[key] for key in ("card", "mode", "seed") if key in setting} | versions


def _keep_rivals(earlier: Row, row: Row) -> None:
    """Timing ours again must not drop a rival that the new run did not reach, or that has a process of its own."""
    for rival, us in earlier.peers_us.items():
        if us is not None and row.peers_us.get(rival) is None:
            row.peers_us[rival], row.notes[rival] = us, earlier.notes.get(rival, _EARLIER)
