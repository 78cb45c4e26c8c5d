"""Puts a program's requests on a connection, and pairs each with its reply."""

from support.wire import (
    Bind,
    Close,
    CopyData,
    CopyDone,
    Describe,
    Execute,
    Flush,
    Parse,
    Q,
    Reply,
    Sync,
)

STATEMENT_ENDS = "CIs"


def bursts(requests):
    """The runs of requests that are sent without waiting for a reply."""
    runs = []
    for request in requests:
        if request.waits or not runs or runs[-1][-1].stands_apart:
            runs.append([])
        runs[-1].append(request)
    return runs


class Player:
    def __init__(self, client, cuts=(), on_sent=None):
        self.on_sent = on_sent
        self.client = client
        self.cuts = cuts
        self.unsent = []
        self.replies = []

    def play(self, burst):
        self.replies = [Reply([])]
        for index, request in enumerate(burst):
            if request.simple:
                self._query(index, request)
            else:
                self._batch(index, request)
        self._wait(len(burst) - 1, "Z", 1)
        return list(zip(burst, self.replies, strict=False))

    def _query(self, index, request):
        self.unsent.append(Q("; ".join(each.text for each in request.statements)))
        copies = [each for each in request.statements if each.copies_in]
        for count, statement in enumerate(copies, 1):
            if statement.style == "simple" and not self._wait(index, "G", count):
                return
            self.unsent += [CopyData(statement.data), CopyDone]

    def _batch(self, index, request):
        for statement in request.prepares:
            name = statement.prepared_as
            self.unsent += [Close("S", name), Parse(statement.template, name)]
        for count, statement in enumerate(request.statements, 1):
            self.unsent += _messages(statement)
            lone = len(request.statements) == 1
            if statement.copies_in and statement.style == "described" and lone:
                self._copy_as_libpq_does(index, statement)
                return
            if statement.copies_in:
                self.unsent += [CopyData(statement.data), CopyDone]
            if statement.style == "flushed":
                self.unsent.append(Flush)
                self._wait(index, STATEMENT_ENDS, count)
        self.unsent.append(Sync)

    def _copy_as_libpq_does(self, index, statement):
        self.unsent.append(Sync)
        if self._wait(index, "G", 1):
            self.unsent += [CopyData(statement.data), CopyDone, Sync]

    def _wait(self, index, kinds, count):
        """Read until that request has `count` messages of `kinds`. False if it fails first."""
        if self.unsent:
            self.client.send(*self.unsent, cuts=self.cuts, pause=0.0002)
            self.unsent = []
            if self.on_sent:
                self.on_sent()
        while True:
            if len(self.replies) > index:
                seen = self.replies[index].kinds
                if sum(map(seen.count, kinds)) >= count:
                    return True
                if kinds != "Z" and ("E" in seen or "Z" in seen):
                    return False
            more = self.client.read_until(kinds + "EZ")
            assert not more.closed, f"the connection ended after {self.replies} {more}"
            self.replies[-1].messages += more.messages
            if more.messages[-1].kind == "Z":
                self.replies.append(Reply([]))


def _messages(statement):
    sql, values = statement.template, statement.values
    if statement.form.portal == "first":
        portal = f"c{statement.tag}"
        return [Parse(sql), Bind(*values, portal=portal), Execute(portal, 1)]
    if statement.form.portal == "rest":
        return [Execute(f"c{statement.tag - 1}")]
    if statement.style == "prepared":
        return [Bind(*values, statement=statement.prepared_as), Execute()]
    if statement.style == "named":
        prepare = [Close("S", "s"), Close("P", "p"), Parse(sql, "s")]
        return [*prepare, Bind(*values, statement="s", portal="p"), Execute("p")]
    if statement.style == "described":
        return [Parse(sql), Describe("S"), Bind(*values), Describe("P"), Execute()]
    return [Parse(sql), Bind(*values), Execute()]
