"""Race aiopool against its peers, with 2 workers each, and check every result."""

import argparse
import json
import sys
from pathlib import Path

from . import report, runner

EXAMPLES = """examples:
  %(prog)s --quick                      see that everything runs
  %(prog)s calls maps --json a.json     two groups
  %(prog)s round_trip.process --peers   one benchmark, with every peer's figure
  %(prog)s --load a.json b.json --markdown docs/benchmarks.md --chart docs/ratios.svg
"""


def parse():
    parser = argparse.ArgumentParser(
        "python -m examples.benchmarks",
        description=__doc__,
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", help="groups, benchmarks or globs, as --list shows them (default: all)")
    add("--skip", nargs="+", default=[], metavar="NAME", help="leave these out")
    add("--list", action="store_true", help="print the names and run nothing")
    add("--quick", action="store_true", help="tiny sizes and one round: the figures mean nothing")
    add("--loop", choices=["asyncio", "uvloop"], default="uvloop")
    add("--peers", action="store_true", help="print every peer's figure, not only the best")
    add("--strict", action="store_true", help="exit with 1 on a missed target, as on a failure")
    add("--time-limit", type=float, default=300, metavar="SECONDS", help="for each benchmark")
    add("--load", nargs="+", default=[], type=Path, metavar="FILE", help="merge saved runs; run only what is named")
    add("--json", type=Path, metavar="FILE", help="save the records")
    add("--markdown", type=Path, metavar="FILE", help="put the tables in this page, between its markers")
    add("--chart", type=Path, metavar="FILE", help="draw the headline ratios, as .svg or .png")
    return parser, parser.parse_args()


def measure(chosen, options):
    environment = runner.environment(options.loop, options.quick)
    for name, title, reason in chosen:
        outcome = {"skipped": reason} if reason else runner.run(name, options.loop, options.quick, options.time_limit)
        yield {"name": name, "title": title, "environment": environment, **outcome}


def show(records, every_peer):
    """Print each record as it comes, and pass it on."""
    title = None
    for record in records:
        if record["title"] != title:
            title = record["title"]
            print(report.heading(title))
        print(*report.lines(record, every_peer), sep="\n", flush=True)
        yield record


def main():
    parser, options = parse()
    try:
        records = runner.merge([record for path in options.load for record in json.loads(path.read_text())])
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"--load takes files that --json wrote: {error!r}")
    chosen = list(runner.select(options.names or ["*"], options.skip)) if options.names or not options.load else []
    for pattern in options.names:
        if not any(runner.matches(name, [pattern]) for name, _, _ in chosen):
            parser.error(f"no benchmark matches {pattern!r}; see --list")
    if options.list:
        print(*(name for name, _, _ in chosen), sep="\n")
        return 0

    try:
        for record in show(measure(chosen, options) if chosen else list(records), options.peers):
            records = runner.merge([*records, record])
    finally:
        if options.json:  # An interrupted run keeps what it has measured.
            options.json.write_text(json.dumps(records, indent=1) + "\n")
    print(f"\n{report.summary(records)}")
    if options.markdown:
        report.write_markdown(records, options.markdown)
    if options.chart:
        report.write_chart(records, options.chart)
    missed = any(row.met is False for record in records for row in report.rows_of(record))
    return int(any("error" in record for record in records) or (options.strict and missed))


if __name__ == "__main__":
    sys.exit(main())
