"""Paired rounds of one workload through PgBouncer and pgguard."""

from dataclasses import dataclass, replace
from statistics import median

from bench.report import Spread, duration, table
from bench.rig import Rig
from bench.workloads import Sample, Workload


@dataclass(frozen=True)
class Comparison:
    title: str
    pgbouncer: list[Sample]
    pgguard: list[Sample]

    def ratio(self, measure: str) -> Spread:
        """pgguard over PgBouncer, round by round, so that drift in the machine cancels out."""
        pairs = zip(self.pgguard, self.pgbouncer, strict=True)
        return Spread.of([getattr(ours, measure) / getattr(base, measure) for ours, base in pairs])


def compare(rig: Rig, workload: Workload) -> Comparison:
    result = Comparison(workload.title, [], [])
    with (
        rig.pgbouncer(tls=workload.tls) as pgbouncer,
        rig.pgguard(tls=workload.tls, policy=workload.policy) as pgguard,
    ):
        turns = [(pgbouncer, result.pgbouncer), (pgguard, result.pgguard)]
        for target, _ in turns:
            workload.run(replace(rig, seconds=1), target)  # fills pools and caches
        for _ in range(rig.rounds):
            for target, samples in turns:
                samples.append(workload.run(rig, target))
            turns.reverse()
    return result


def ratios_table(comparisons: list[Comparison]) -> str:
    return table(
        "pgguard as a ratio to PgBouncer: median (least to most) of the paired rounds",
        ["Workload", "CPU per transaction", "Throughput", "Latency"],
        [
            [each.title, *(str(each.ratio(name)) for name in ("cpu", "throughput", "latency"))]
            for each in comparisons
        ],
    )


def medians_table(comparisons: list[Comparison]) -> str:
    rows = []
    for each in comparisons:
        sides = (each.pgbouncer, each.pgguard)
        cpu = [duration(median(sample.cpu for sample in side)) for side in sides]
        rates = [f"{median(sample.throughput for sample in side):,.1f}" for side in sides]
        latency = [duration(median(sample.latency for sample in side)) for side in sides]
        rows.append([each.title, *map(" / ".join, (cpu, rates, latency))])
    return table(
        "Medians: PgBouncer / pgguard",
        ["Workload", "CPU per transaction", "Transactions a second", "Latency"],
        rows,
    )
