"""What one of the doctor's checks found."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Finding:
    status: Literal["passed", "warning", "failed", "skipped"]
    message: str
    figures: dict[str, Any] = field(default_factory=dict)
