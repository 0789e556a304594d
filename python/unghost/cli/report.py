"""`unghost report`."""

from typing import Annotated

from typer import Argument, Option

from unghost.cli.printing import print_line


def report(
    folder: Annotated[str, Argument(help="The folder or URL of a run, an audit or an evaluation.")],
    out: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="By default _report.html in a run's or an audit's folder, report.html in an "
            "evaluation's, or unghost-report.html here for a URL.",
        ),
    ] = None,
    top: Annotated[int, Option(metavar="N", help="The images in each of a prompt's lists.")] = 6,
    images: Annotated[
        str | None, Option(metavar="DIR", help="The folder of the photos, if they have moved.")
    ] = None,
) -> None:
    """Write one HTML page of where the model sees each prompt or phrase, and where it errs."""
    from unghost.report.page import write_report

    print_line(str(write_report(folder, out=out, top=top, images=images)))
