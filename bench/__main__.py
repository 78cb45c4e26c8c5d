"""The benchmark's command line. Markdown goes to stdout, and progress to stderr."""

import os
import platform
import re
import resource
import sys
from pathlib import Path

import click
import psutil
import psycopg

from bench.approvals import asking, backfilling
from bench.chart import draw
from bench.comparison import compare, medians_table, ratios_table
from bench.crowd import crowd
from bench.history import row_history
from bench.journal import conserving, journaling, watching
from bench.logins import logins
from bench.masking import masking
from bench.mcp import first_call
from bench.rig import (
    MANY_CONNECTIONS,
    PGGUARD,
    RELEASE,
    USUAL_CONNECTIONS,
    Rig,
    output_of,
    start_rig,
)
from bench.schema import schema
from bench.shipped import shipped
from bench.studies import memory, scaling, stalls
from bench.trips import trips
from bench.undo import undoing
from bench.usage import stolen_since
from bench.workloads import AGENT_STEPS, WORKLOADS
from pgguard.demo.processes import LaunchError, forget_postgres_environment

# By the server's max_connections. The journal's cost depends on that, so it is measured under both.
STUDIES = {
    USUAL_CONNECTIONS: (
        shipped,
        trips,
        logins,
        schema,
        watching,
        journaling,
        conserving,
        undoing,
        row_history,
        asking,
        backfilling,
        first_call,
        masking,
    ),
    MANY_CONNECTIONS: (journaling, memory, scaling, stalls, crowd),
}
NAMES = [workload.name for workload in WORKLOADS]
NAMES += dict.fromkeys(study.__name__ for studies in STUDIES.values() for study in studies)
ROOT = Path(__file__).parent.parent
DOCS_CHART = ROOT / "docs" / "benchmark.svg"
BUILT_RELEASE = ROOT / ".tools" / "release" / "bin" / "pgguard"


@click.command(context_settings={"show_default": True})
@click.option(
    "--workload",
    "-w",
    "names",
    type=click.Choice(NAMES),
    multiple=True,
    help="Run only these. Repeat the flag for more.",
)
@click.option("--rounds", type=click.IntRange(1), default=7, help="Paired rounds of each workload.")
@click.option(
    "--seconds", type=click.IntRange(1), default=1, help="Measured length of a pgbench run."
)
@click.option(
    "--size",
    type=click.FloatRange(0, 1, min_open=True),
    default=1.0,
    help="Fraction of the full rows, bytes and sessions, for a quick trial.",
)
@click.option(
    "--pgguard",
    default=str(Path(sys.executable).with_name("pgguard")),
    help="The executable to measure.",
)
@click.option(
    "--release",
    default=str(BUILT_RELEASE) if BUILT_RELEASE.exists() else "",
    metavar="PROGRAM",
    help="The last release's executable, to compare with. An empty value leaves it out.",
)
@click.option(
    "--chart",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Where to draw the chart. A run of everything at full size draws docs/benchmark.svg.",
)
def main(
    names: tuple[str, ...],
    rounds: int,
    seconds: int,
    size: float,
    pgguard: str,
    release: str,
    chart: Path | None,
) -> None:
    """Measure pgguard against PgBouncer and its own last release, on a throwaway Postgres."""
    if sys.platform != "linux":
        raise click.ClickException(
            "the benchmark reads CPU time and memory as only Linux gives them"
        )
    if chart is None and not names and size == 1:
        chart = DOCS_CHART
    forget_postgres_environment()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    names = names or tuple(NAMES)
    before = psutil.cpu_times()
    try:
        for connections, studies in STUDIES.items():
            chosen = [study for study in studies if study.__name__ in names]
            if not chosen and connections != USUAL_CONNECTIONS:
                continue
            with start_rig(pgguard, release, rounds, seconds, size, connections) as rig:
                if connections == USUAL_CONNECTIONS:
                    click.echo(_conditions(rig))
                    _compare(rig, names, chart)
                for study in chosen:
                    click.echo(f"{study.__name__}...", err=True)
                    click.echo(study(rig))
    except (LaunchError, psycopg.Error) as error:
        raise click.ClickException(str(error)) from None
    stolen = stolen_since(before)
    click.echo(f"The hypervisor gave {stolen:.1%} of this run's CPU time to other machines.")


def _compare(rig: Rig, names: tuple[str, ...], chart: Path | None) -> None:
    comparisons = []
    for workload in WORKLOADS:
        if workload.name in names:
            comparisons.append(result := compare(rig, workload))
            ratios = f"CPU {result.ratio('cpu')}, throughput {result.ratio('throughput')}"
            if RELEASE in result.samples:
                ratios += f", CPU to the release's {result.ratio('cpu', RELEASE)}"
            click.echo(f"{workload.name}: {ratios}", err=True)
    if comparisons:
        click.echo(ratios_table(comparisons))
        click.echo(medians_table(comparisons))
        if chart:
            draw(comparisons, chart)


def _conditions(rig: Rig) -> str:
    programs = (rig.builds[PGGUARD], rig.pgbouncer_program, str(rig.server.binaries / "postgres"))
    versions = [output_of([program, "--version"]).splitlines()[0] for program in programs]
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = models[0] if models else platform.machine()
    memory = psutil.virtual_memory().total / 2**30
    lines = [
        f"- {len(os.sched_getaffinity(0))} cores of {processor} and {memory:.0f} GiB,"
        " shared by client, proxy and server",
        f"- {'; '.join(versions)}",
        f"- {rig.rounds} paired rounds after one to warm up; pgbench is measured for"
        f" {rig.seconds} s after its first, with 16 clients unless stated",
        "- With a connection per transaction, 1 client: PgBouncer reuses its server connection,"
        " and pgguard opens a new one",
        f"- An agent's visit, 1 client: a login, then {AGENT_STEPS} times a read, a keyed"
        " transaction of two writes and a read, all in new SQL. 1 ms away: 4 clients",
    ]
    if rig.size != 1:
        lines.append(f"- A trial at {rig.size:g} of the sizes that the titles give")
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    main()
