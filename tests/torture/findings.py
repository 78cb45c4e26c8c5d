"""With TORTURE_KEEP_GOING, a run gathers one example of each kind of failure."""

import re
from collections import Counter
from contextlib import contextmanager

from torture import scale

PARTICULARS = re.compile(r"[{\[<(\n].*", re.DOTALL)


class Findings:
    def __init__(self):
        self.counts = Counter()
        self.examples = {}

    @contextmanager
    def noting(self):
        try:
            yield
        except (AssertionError, TimeoutError) as error:
            if not scale.KEEP_GOING:
                raise
            kind = PARTICULARS.sub("...", str(error))
            text = "\n".join([str(error), *getattr(error, "__notes__", [])])
            self.counts[kind] += 1
            self.examples[kind] = min(text, self.examples.get(kind, text), key=len)

    def __str__(self):
        kinds = [f"{count:>6}  {kind}" for kind, count in self.counts.most_common()]
        return "\n\n".join(["\n".join(["Found:", *kinds]), *self.examples.values()])
