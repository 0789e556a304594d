"""`unghost app`."""

import signal
import sys
import time
import webbrowser
from contextlib import suppress
from typing import Annotated

from typer import Option

from unghost.cli.chat_flags import CHAT_MODEL_HELP, ChatFlags
from unghost.cli.options import ModelFlags, with_flag_groups
from unghost.cli.printing import note, print_line


@with_flag_groups
def serve(
    model: ModelFlags,
    chat_model: Annotated[
        str | None, Option(help=f"The chat tab's model. {CHAT_MODEL_HELP}")
    ] = None,
    port: Annotated[
        int | None, Option(min=0, max=65535, help="By default 7860, or any free one.")
    ] = None,
    open_browser: Annotated[bool, Option("--open", help="Open the page in a browser.")] = False,
) -> None:
    """Try prompts and question a chat model, in a local page."""
    from unghost.app.server import serving

    chat = ChatFlags(chat_model, model.device, model.dtype, model.allow_pickle)
    # `kill` ends it as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt), serving(model.load, chat.load, chat.name, port) as url:
            print_line(url)
            sys.stdout.flush()
            note("The page is ready. Ctrl-C stops it.")
            if open_browser and not webbrowser.open(url):
                note("warning: No browser was found: open the address yourself.")
            while True:
                time.sleep(3600)
    finally:
        signal.signal(signal.SIGTERM, before)
