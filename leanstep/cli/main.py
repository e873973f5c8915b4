"""The entry point, and the one place where errors become exit codes."""

import errno
import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import nullcontext

from leanstep.cli.arguments import parse
from leanstep.cli.log import debug_log
from leanstep.core.errors import LeanstepError, UsageError

FITS, DOES_NOT_FIT, BAD_USAGE, INTERRUPTED = 0, 1, 2, 130
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF, errno.EIO)


def main(argv: Sequence[str] | None = None) -> int:
    show_stack, options = False, None
    try:
        if sys.stdout is None:
            raise UsageError("Standard output is closed. Redirect it to a file, or to /dev/null.")
        options = parse(list(sys.argv[1:] if argv is None else argv))
        show_stack = options.traceback or options.verbose
        if options.command == "run":
            from leanstep.cli.run import run

            with debug_log() if options.verbose else nullcontext():
                return run(options)
        if argv is None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that children are ended
        from leanstep.cli import commands

        with debug_log() if options.verbose else nullcontext():
            succeeded = getattr(commands, options.command)(options)
        sys.stdout.flush()
        return FITS if succeeded else DOES_NOT_FIT
    except SystemExit as error:  # argparse has printed why
        return BAD_USAGE if error.code else 0
    except KeyboardInterrupt:
        if options is not None and options.command == "run":
            raise  # so that Python ends by the signal, as the script would have
        print("leanstep: interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BAD_USAGE
    except LeanstepError as error:
        if show_stack:
            print(getattr(error, "stack", "") or traceback.format_exc(), file=sys.stderr)
        print(f"leanstep: {str(error).strip()}", file=sys.stderr)
        return BAD_USAGE
    except Exception as error:  # Python would exit with 1, which means "does not fit"
        if isinstance(error, OSError) and error.errno in _CANNOT_WRITE and error.filename is None:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python tries again at exit
            print(f"leanstep: cannot write the output: {error.strerror}. Send it elsewhere.", file=sys.stderr)
            return BAD_USAGE
        traceback.print_exc()
        print("leanstep: this is a bug in leanstep. Please report it with the lines above.", file=sys.stderr)
        return BAD_USAGE
