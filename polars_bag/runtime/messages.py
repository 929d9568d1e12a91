"""Warnings attributed to the caller's source line, and detection of interactive sessions."""

import sys
import warnings
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import TypeVar

Argument = TypeVar("Argument")
Result = TypeVar("Result")

# The `np.errstate` decorator inserts a NumPy stack frame between two frames of this package.
_INTERNAL_PREFIXES = ("polars_bag.", "numpy._core._ufunc_config")
_CallSite = tuple[str, int, str]  # filename, line number and module name
_query_call_site: ContextVar[_CallSite | None] = ContextVar("query_call_site", default=None)


def _find_call_site() -> _CallSite:
    """Return the innermost call site outside the package, or the one that built the lazy query."""
    if (call_site := _query_call_site.get()) is not None:
        return call_site
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_INTERNAL_PREFIXES):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "<unknown>")


def find_public_call_name() -> str:
    """Return the name of the function of this package that the caller's code called."""
    frame = sys._getframe()
    while frame.f_back and frame.f_back.f_globals.get("__name__", "").startswith("polars_bag."):
        frame = frame.f_back
    return frame.f_code.co_name


def emit_warning(message: str) -> None:
    """Emit `message` as a UserWarning attributed to the call site outside the package."""
    filename, line_number, module_name = _find_call_site()
    module_globals = getattr(sys.modules.get(module_name), "__dict__", {})
    # Deduplicates repeated warnings.
    registry = module_globals.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, UserWarning, filename, line_number, module_name, registry)


def bind_call_site(function: Callable[[Argument], Result]) -> Callable[[Argument], Result]:
    """Wrap `function` so that its warnings point to the current call site, from any thread."""
    call_site = _find_call_site()

    def call_in_context(argument: Argument) -> Result:
        context = copy_context()
        context.run(_set_query_call_site, call_site)
        return context.run(function, argument)

    return call_in_context


def _set_query_call_site(call_site: _CallSite) -> None:
    """Set the context variable. Queries can pickle this function, but not a ContextVar."""
    _query_call_site.set(call_site)


def is_interactive_session() -> bool:
    """Return whether stderr is a terminal or the process is a notebook kernel."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
