"""Share and analyse customer data with a person-level differential privacy guarantee."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from incrowd.errors import Refusal, UserError

if TYPE_CHECKING:
    from incrowd.commands.attribute import attribute
    from incrowd.commands.audit import audit
    from incrowd.commands.compare import compare
    from incrowd.commands.estimator import PrivateRegression
    from incrowd.commands.evaluate import evaluate
    from incrowd.commands.ledger import ledger
    from incrowd.commands.mask import mask
    from incrowd.commands.plan import plan
    from incrowd.commands.regress import regress
    from incrowd.commands.sample import sample
    from incrowd.commands.schema import schema
    from incrowd.commands.share import share
    from incrowd.commands.simulate import simulate
    from incrowd.commands.summarize import summarize
    from incrowd.commands.verify import verify

__version__ = "0.1.0"

__all__ = [  # noqa: RUF022 - `incrowd --help` lists the commands in this order
    "share",
    "sample",
    "schema",
    "regress",
    "summarize",
    "attribute",
    "mask",
    "evaluate",
    "audit",
    "compare",
    "plan",
    "ledger",
    "verify",
    "simulate",
    "PrivateRegression",
    "Refusal",
    "UserError",
]
COMMANDS = tuple(name for name in __all__ if name.islower())


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `incrowd --help` does not wait for NumPy and Polars.
    if name not in __all__:
        raise AttributeError(f"module 'incrowd' has no attribute {name!r}")
    return getattr(
        import_module(f"incrowd.commands.{name if name in COMMANDS else 'estimator'}"), name
    )


def __dir__() -> list[str]:
    return __all__
