"""What to build: a model, a precision and a batch size."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from models.harness.accuracy import PRECISIONS
from models.harness.export import BUILD, MODEL_NAMES

FRONT_ENDS = ("onnx", "torch")


@dataclass(frozen=True)
class Case:
    target: str
    model: str
    precision: str
    batch: int = 1

    @classmethod
    def parse(cls, target: str, text: str) -> "Case":
        """Read `model[:precision[:batch]]`. The precision `default` is the target's own."""
        model, _, rest = text.partition(":")
        precision, _, batch = rest.partition(":")
        precisions = PRECISIONS[target]
        if precision in ("", "default"):
            precision = precisions[0]
        if model not in MODEL_NAMES:
            raise ValueError(f"{text}: the models are {', '.join(MODEL_NAMES)}")
        if precision not in precisions:
            raise ValueError(f"{text}: the precisions for {target} are {', '.join(precisions)}")
        if batch and not (batch.isdecimal() and int(batch) > 0):
            raise ValueError(f"{text}: the batch must be a positive integer")
        return cls(target, model, precision, int(batch or 1))

    def __str__(self) -> str:
        return f"{self.model}:{self.precision}:{self.batch}"

    @property
    def precision_option(self) -> str | None:
        return None if self.precision == PRECISIONS[self.target][0] else self.precision

    def file(self, ending: str) -> Path:
        return BUILD / f"{self.model}-{self.target}-{self.precision}-b{self.batch}-{ending}"

    def compile(
        self, *source: object, library: Path, jobs: int, archs: tuple[str, ...] = (), **others: Any
    ) -> Any:
        """Build with doccc's public call, naming only the options that differ from its defaults."""
        import doccc

        options: dict[str, Any] = {"target": self.target, "output": library, "jobs": jobs, **others}
        if self.precision_option:
            options["precision"] = self.precision_option
        if archs:
            options["arch"] = list(archs)
        BUILD.mkdir(exist_ok=True)
        return doccc.compile(*source, **options)
