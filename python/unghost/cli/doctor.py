"""`unghost doctor`."""

import sys
from dataclasses import asdict

from typer import Exit

from unghost.cli.options import JsonFlag
from unghost.cli.printing import print_json, print_line

_FORMAT_VERSION = 1
_NAME_WIDTH = 33


def doctor(json: JsonFlag = False) -> None:
    """Check the installation and the kernels. The exit status is 1 if something is wrong."""
    from unghost.doctor import examine

    findings = []
    for finding in examine():
        findings.append(finding)
        if not json:
            status = "PROBLEM" if finding.status == "problem" else finding.status
            print_line(f"{status:<9}{finding.name:<{_NAME_WIDTH}} {finding.value}")
            if finding.advice:
                print_line(f"{'':<{9 + _NAME_WIDTH}} {finding.advice}")
            sys.stdout.flush()  # the next check may crash the process
    problems = [finding.name for finding in findings if finding.status == "problem"]
    if json:
        listed = [asdict(finding) for finding in findings]
        print_json({"format_version": _FORMAT_VERSION, "ok": not problems, "findings": listed})
    else:
        print_line(f"Problems with: {', '.join(problems)}." if problems else "No problems found.")
    if problems:
        raise Exit(1)
