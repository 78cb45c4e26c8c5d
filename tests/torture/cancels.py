"""Programs with a request that only a cancel can end, and the cancel, at a generated moment."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

from hypothesis import strategies as st
from torture.programs import CLOSINGS, OPENINGS, SOUND_PHRASES, Program, Step, phrases, weighted
from torture.units import require

from support import wait_until
from support.link import TO_CLIENT, TO_SERVER
from support.sockets import wait_until_read

TAKES_EFFECT_WITHIN = 5
SCRIPTS = st.lists(
    phrases(
        {
            "write": 24,
            "read": 4,
            "hidden_write": 4,
            "set_local_role": 2,
            "savepoint_b write release_b": 2,
            "savepoint_b write rollback_to_b": 2,
            "commit begin": 2,
            "commit_chain": 2,
            "write_bulky": 3,
        }
    ),
    min_size=1,
    max_size=5,
)
ENDINGS = phrases({"commit": 4, "write commit": 2, "": 3})
AFTERMATHS = phrases({"": 2, "read": 2, "write": 1, "rollback_to_a write": 3})
STYLES = weighted(simple=4, unnamed=1, described=1, named=1, prepared=1)


@st.composite
def cancelled_programs(draw):
    opening, before = draw(OPENINGS), []
    if draw(st.booleans()):
        opening, before = [], [*opening, *draw(SOUND_PHRASES), "savepoint_a"]
    script = [word for phrase in draw(SCRIPTS) for word in phrase]
    first, *rest = [*opening, *script, "gate", *draw(ENDINGS)]
    style = draw(STYLES)
    steps = [Step(word, "wait", style) for word in [*before, first]]
    steps += [Step(word, "join", style) for word in rest]
    steps += [Step(word, "wait", style) for word in draw(AFTERMATHS) + draw(CLOSINGS)]
    return Program(tuple(steps))


class Canceller:
    """Cancels a request once, at a moment when Postgres alone would act on the cancel.

    `link` lies between the proxy and the server. Silencing it holds a request between two of its
    statements, if the proxy sends them one by one.
    """

    def __init__(self, stage, link, seed):
        self.stage = stage
        self.link = link
        self.chance = random.Random(seed)

    @contextmanager
    def cancelling(self, client, request):
        answered = Event()
        names = [each.name for each in request.statements]
        if "write_bulky" in names and request.simple:
            trap = self.link.silence_at(b"WHERE 0 NOT IN", TO_SERVER)
            strike = self._while_it_is_read
        else:
            skip = self.chance.randrange(names[: names.index("gate")].count("write") + 1)
            trap = self.link.silence_at(b"INSERT 0 ", TO_CLIENT, skip=skip)
            strike = self._between_statements
        with ThreadPoolExecutor(1) as pool:
            outcome = []
            try:
                yield lambda: outcome.append(pool.submit(self._run, strike, client, trap, answered))
            finally:
                answered.set()
                self._release()
        moment, lost = outcome[0].result()
        require(not lost, "P5", f"a cancel was lost {moment}")
        self.stage.reached[f"cancelled {moment}"] += 1

    def _run(self, strike, client, trap, answered):
        moment = strike(client, trap, answered)
        self._release()
        lost = not answered.wait(TAKES_EFFECT_WITHIN)
        if lost:
            self._at_the_gate(client, answered)
        return moment, lost

    def _release(self):
        self.link.disarm()
        self.link.resume()

    def _while_it_is_read(self, client, trap, answered):
        wait_until_read(client)
        client.cancel()
        if not trap.sprung.is_set():
            return "while its text was read"
        # The text was already on its way, and a cancel may overtake that on any network.
        self._release()
        return self._at_the_gate(client, answered)

    def _between_statements(self, client, trap, answered):
        def place():
            is_silenced = trap.sprung.is_set()
            waits = self.stage.wait_event(client.pid)
            if answered.is_set() or waits == "advisory":
                return "gate"
            return "between" if is_silenced and waits == "ClientRead" else None

        if wait_until(place, "the request to stall") == "gate":
            return self._at_the_gate(client, answered)
        client.cancel()
        return "between statements"

    def _at_the_gate(self, client, answered):
        wait_until(lambda: answered.is_set() or self.stage.wait_event(client.pid) == "advisory")
        if answered.is_set():
            return "too late"
        client.cancel()
        return "on the server"
