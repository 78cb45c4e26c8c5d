"""Paired rounds of one workload through PgBouncer, pgguard and pgguard's last release."""

from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median

from bench.report import Spread, duration, table
from bench.rig import PGBOUNCER, PGGUARD, RELEASE, Rig
from bench.workloads import Sample, Workload
from pgguard.demo.distance import DistantLink

MEASURES = {"cpu": "CPU per transaction", "throughput": "Throughput", "latency": "Latency"}


@dataclass(frozen=True)
class Comparison:
    title: str
    samples: dict[str, list[Sample]]  # by proxy

    def ratio(self, measure: str, base: str = PGBOUNCER) -> Spread:
        """pgguard over the other, round by round, so that drift in the machine cancels out."""
        pairs = zip(self.samples[PGGUARD], self.samples[base], strict=True)
        return Spread.of(
            [getattr(ours, measure) / getattr(other, measure) for ours, other in pairs]
        )

    def shown(self, measure: str, base: str) -> str:
        return str(self.ratio(measure, base)) if base in self.samples else ""


def compare(rig: Rig, workload: Workload) -> Comparison:
    with ExitStack() as stack:
        port, tls = rig.server.port, workload.tls
        if workload.delay:
            port = stack.enter_context(DistantLink(port, workload.delay)).port
        proxies = [rig.pgbouncer(tls=tls, upstream=port)]
        proxies += [
            rig.pgguard(build, tls=tls, policy=workload.policy, upstream=port)
            for build in rig.builds
            if build == PGGUARD or not workload.uses_ledger
        ]
        targets = [stack.enter_context(proxy) for proxy in proxies]
        result = Comparison(workload.title, {target.name: [] for target in targets})
        for target in targets:
            workload.run(rig, target)  # fills pools and caches
        for _ in range(rig.rounds):
            for target in targets:
                result.samples[target.name].append(workload.run(rig, target))
            targets.reverse()  # pgguard stays in the middle, next to each of the others
    return result


def ratios_table(comparisons: list[Comparison]) -> str:
    columns = {heading: (measure, PGBOUNCER) for measure, heading in MEASURES.items()}
    if any(RELEASE in each.samples for each in comparisons):
        columns["CPU, to the release's"] = ("cpu", RELEASE)
        columns["Throughput, to the release's"] = ("throughput", RELEASE)
    return table(
        "pgguard as a ratio to PgBouncer: median (least to most) of the paired rounds",
        ["Workload", *columns],
        [
            [each.title, *(each.shown(*column) for column in columns.values())]
            for each in comparisons
        ],
    )


def medians_table(comparisons: list[Comparison]) -> str:
    rows = []
    for each in comparisons:
        sides = each.samples.values()
        cpu = [duration(median(sample.cpu for sample in side)) for side in sides]
        rates = [f"{median(sample.throughput for sample in side):,.1f}" for side in sides]
        latency = [duration(median(sample.latency for sample in side)) for side in sides]
        rows.append([each.title, *map(" / ".join, (cpu, rates, latency))])
    return table(
        f"Medians: {' / '.join(comparisons[0].samples)}",
        ["Workload", "CPU per transaction", "Transactions a second", "Latency"],
        rows,
    )
