# Each target sets up what it needs, in .venv and .tools. See docs/development.md.

PYTHON ?= python3
JOBS ?= 3
TESTS ?= tests

VENV := $(CURDIR)/.venv/bin
# Finds or installs Postgres, then runs the rest of the line.
WITH_POSTGRES := scripts/with-postgres
# -P keeps the checkout from shadowing the installed, compiled package.
PYTEST := $(WITH_POSTGRES) "$(VENV)/python" -P -m pytest

export PYTHON

.PHONY: demo test stacks lint bench torture environment installed clients clean

demo:
	@scripts/install-python .tools/demo
	@PGGUARD_COMPILE=0 scripts/install-pgguard .tools/demo
	@$(WITH_POSTGRES) .tools/demo/bin/pgguard demo $(FLAGS)

test: installed clients
	$(PYTEST) -n $(JOBS) $(TESTS)

stacks: installed
	@scripts/install-stacks
	PGGUARD_PG_BIN=$$(scripts/install-conda postgres-16 postgresql=16 pgvector) \
		$(PYTEST) -n $(JOBS) tests/stacks

lint: environment
	"$(VENV)/ruff" check
	"$(VENV)/ruff" format --check
	"$(VENV)/mypy"

bench: installed
	@scripts/install-python .venv bench/requirements.txt
	@scripts/install-release || echo "The benchmark will have no column for the last release."
	$(WITH_POSTGRES) "$(VENV)/python" -m bench $(FLAGS)

torture: installed
	TORTURE_PROGRAMS=20000 TORTURE_CANCELS=1000 TORTURE_SCHEDULES=2000 TORTURE_FAULTS=500 \
		TORTURE_UNDOS=5000 $(PYTEST) -n 2 --dist loadgroup tests/torture -k "not test_soak"
	TORTURE_EFFECTS=3000 $(PYTEST) tests/approvals/test_only_what_was_shown.py
	TORTURE_MASKINGS=20000 $(PYTEST) tests/masking/test_against_postgres.py
	TORTURE_RESTORES=200 $(PYTEST) tests/restore/test_generated.py
	TORTURE_SOAK_SECONDS=600 TORTURE_SOAK_CONNECTIONS=100000 $(PYTEST) -s tests/torture/test_soak.py
	for target in startup frontend backend key session; do \
		PYTHONPATH=.:tests "$(VENV)/python" -P -m fuzz.run $$target 600 || exit; \
	done

environment:
	@scripts/install-python .venv requirements-dev.txt

installed: environment
	@scripts/install-pgguard .venv

clients:
	@scripts/install-drivers || echo "Tests that need the missing clients will be skipped."

clean:
	rm -rf .venv .tools
