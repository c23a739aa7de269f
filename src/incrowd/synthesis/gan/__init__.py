"""The GAN. Training needs the extra `gan`; importing this package and sampling do not."""

import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING

from incrowd.errors import UserError, require_choice
from incrowd.synthesis.context import Generator, SynthesisConfig, SynthesisContext

if TYPE_CHECKING:
    from incrowd.synthesis.panel.timeline import Timeline

ARCHITECTURES = ("dense", "conv")
MAX_COLUMNS = 200
_EXTRA_MODULES = ("jax", "optax", "dp_accounting", "randomgen")


def require_extra() -> None:
    if sys.version_info >= (3, 15) and find_spec("dp_accounting") is None:
        raise UserError(
            "The GAN needs Python 3.14, as its accountant (dp-accounting, through dm-tree) has no "
            "build for later versions. There, install the extra with: pip install 'incrowd[gan]'"
        )
    if missing := [name for name in _EXTRA_MODULES if find_spec(name) is None]:
        raise UserError(
            f"The GAN needs {', '.join(missing)}. Install the extra with: "
            "pip install 'incrowd[gan]'"
        )


def check_gan(config: SynthesisConfig) -> None:
    """Refuse, before any privacy is spent, what needs no rows to be refused."""
    require_choice(config.architecture or "dense", ARCHITECTURES, "`architecture=`")
    if len(config.columns) > MAX_COLUMNS:
        raise UserError(
            f"The GAN takes at most {MAX_COLUMNS} columns, not {len(config.columns)}. Choose "
            "some with `keep=` or `drop=`, or use `method='marginal'`."
        )
    require_extra()


def fit_gan(context: SynthesisContext, timeline: Timeline | None = None) -> Generator:
    """Spends the rest of the budget."""
    from incrowd.synthesis.gan import fit

    return fit.fit_panel_gan(context, timeline) if timeline else fit.fit_table_gan(context)
