"""Work on a whole ledger, a few rollouts at a time, in one process or many."""

from typing import TYPE_CHECKING

from .._lazy import lazy_exports

if TYPE_CHECKING:
    from .auditing import audit
    from .exporting import export
    from .summary import Summary
else:
    # `workers` also serves replay, which must not pay for importing the ledger and the linker.
    __getattr__ = lazy_exports(
        __name__, {"Summary": ".summary", "audit": ".auditing", "export": ".exporting"}
    )

__all__ = ["Summary", "audit", "export"]
