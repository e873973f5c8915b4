"""A plan: which strategies to use, and with which settings."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from leanstep.core.errors import UsageError

PLAN_SCHEMA = 1
Settings = dict[str, Any]


@dataclass(frozen=True)
class Plan:
    """Settings by strategy name. The empty plan is the plain loop."""

    strategies: Mapping[str, Settings] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.strategies

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """A list of blocks counts by its length, which is quick and tells most of them apart."""
        settings = ((name, *item) for name, own in self.strategies.items() for item in own.items())
        parts = [(n, key, len(v) if isinstance(v, list | dict) else v) for n, key, v in settings]
        return hash(frozenset([*self.strategies, *parts]))

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.strategies,)  # another process hashes strings otherwise

    def using(self, name: str, settings: Settings | None) -> "Plan":
        """A copy with one strategy set, or removed if `settings` is None."""
        others = {key: value for key, value in self.strategies.items() if key != name}
        return Plan(others if settings is None else others | {name: settings})

    def to_dict(self) -> dict[str, Any]:
        return {"schema": PLAN_SCHEMA, "strategies": json.loads(json.dumps(self.strategies))}

    @classmethod
    def load(cls, source: "Plan | Mapping[str, Any] | str | Path") -> "Plan":
        """From a plan, a report's JSON, a bare `{name: settings}` mapping, or a JSON file of one."""
        if isinstance(source, Plan):
            return source
        data: Any = _read_json(Path(source)) if isinstance(source, str | Path) else source
        if isinstance(data, Mapping) and "plan" in data:
            data = data["plan"]
        if isinstance(data, Mapping) and "strategies" in data:
            if data.get("schema", PLAN_SCHEMA) != PLAN_SCHEMA:
                raise UsageError(
                    f"This plan has format {data['schema']!r}, and this leanstep reads format "
                    f"{PLAN_SCHEMA}. Upgrade leanstep, or plan again."
                )
            data = data["strategies"]
        if not isinstance(data, Mapping) or not all(isinstance(v, Mapping) for v in data.values()):
            raise UsageError(
                "A plan maps strategy names to settings, such as "
                "{'gradient_accumulation': {'micro_batch_size': 4}}. Take one from report.plan."
            )
        return cls({name: dict(settings) for name, settings in data.items()})


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Cannot read the plan {path}: {error}. Write one with `leanstep plan FILE --json`."
        ) from None
