import pytest
from torture.policies import policy_text
from torture.stage import Stage


@pytest.fixture
def new_stage(db, guard):
    def create(profiles):
        stage = Stage(db, profiles)
        stage.port = guard(policy_text(profiles)).port
        return stage

    return create


@pytest.fixture
def report(capsys):
    """Prints a run's counts, which pytest would otherwise show only on failure."""

    def show(title, counts):
        with capsys.disabled():
            print(f"\n{title}")
            for name, count in sorted(counts.items()):
                print(f"{count:>10,}  {name}")

    return show
