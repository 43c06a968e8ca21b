# Each target sets up what it needs: the virtual environment, PostgreSQL, other programs.

BIN := .venv/bin
# More workers than a small machine has cores, since many tests wait for a limit to pass.
WORKERS := 4
PYTEST := $(BIN)/python -m pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder $(ARGS)
WITH_POSTGRESQL := bash tools/with-postgresql.sh
ON_POSTGRESQL_18 := STATEWATCH_PG_BIN="$(CURDIR)/.tools/postgresql-18/bin"
export STATEWATCH_CORPUS ?= $(abspath ../shared/corpus)
# The tests start Python hundreds of times, and each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-programs test-postgresql-18 test-all test-release
.PHONY: programs lint replay bench drill reference pins
.NOTPARALLEL:

demo: .venv/.runtime
	@$(WITH_POSTGRESQL) $(BIN)/statewatch demo $(ARGS)

test: .venv/.development
	$(WITH_POSTGRESQL) $(PYTEST) -m "not programs and not long"

test-programs: programs
	$(WITH_POSTGRESQL) $(PYTEST) -m "programs and not long"

test-postgresql-18: .venv/.development
	bash tools/install/postgresql-18.sh
	$(ON_POSTGRESQL_18) $(PYTEST) -m "by_version and not programs and not long"

test-all: programs
	$(WITH_POSTGRESQL) $(PYTEST)

# tests/support/release.py says what the seed changes.
SEED := $(shell od -An -N4 -tu4 /dev/urandom | tr -d ' ')
test-release: export RELEASE_SEED := $(SEED)
test-release: programs
	@test -d "$(STATEWATCH_CORPUS)" || { echo "Set STATEWATCH_CORPUS to the corpus." >&2; exit 2; }
	@echo "Seed $(SEED). To repeat this run: make test-release SEED=$(SEED)"
	$(WITH_POSTGRESQL) $(PYTEST)
	$(ON_POSTGRESQL_18) $(PYTEST) tests/gate tests/database
	$(ON_POSTGRESQL_18) $(PYTEST) -m by_version --ignore tests/gate --ignore tests/database

programs: .venv/.development
	bash tools/install-all.sh

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

replay: .venv/.runtime
	$(WITH_POSTGRESQL) $(BIN)/python -m benchmarks.replay "$(STATEWATCH_CORPUS)" $(ARGS)

bench: .venv/.development
	bash tools/install/pgbouncer.sh
	$(WITH_POSTGRESQL) $(BIN)/python -m benchmarks.speed $(ARGS)

drill: .venv/.development
	$(WITH_POSTGRESQL) $(BIN)/python -m benchmarks.drill $(ARGS)

reference: .venv/.runtime
	$(BIN)/python tools/write_reference.py

# After a change to pyproject.toml. `make pins ARGS=--upgrade` also moves the other pins.
COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-annotate \
	--custom-compile-command "make pins" pyproject.toml
pins: .venv/.development
	$(COMPILE) -o requirements.txt $(ARGS)
	$(COMPILE) --extra dev -c requirements.txt -o requirements-dev.txt $(ARGS)

PIP := $(BIN)/python -m pip install -qq --disable-pip-version-check --no-deps

.venv/.runtime: requirements.txt pyproject.toml
	@bash tools/make-venv.sh
	@echo "Installing the pinned packages into .venv (once, about a minute)"
	@$(PIP) -r requirements.txt -e .
	@touch $@

.venv/.development: requirements-dev.txt .venv/.runtime
	@echo "Installing the pinned test tools into .venv"
	@$(PIP) --no-compile -r requirements-dev.txt
	@touch $@
