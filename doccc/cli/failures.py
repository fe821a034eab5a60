"""How a command reports an error."""

import sys
import traceback

from doccc.errors import Error, InputError


def report_failure(error: Exception, debug: bool, subject: str | None = None) -> int:
    """Print `error` on standard error, and return the exit status that it calls for."""
    if debug:
        traceback.print_exception(error)
    if isinstance(error, Error | OSError):
        message = str(error)
    else:
        message = f"internal error, {type(error).__name__}: {error}"
        message += "" if debug else "\nRun the command again with --debug to see where."
    about = f"{subject}: " if subject and not message.startswith(subject) else ""
    print(f"error: {about}{message}", file=sys.stderr)
    return 2 if isinstance(error, InputError) else 1
