PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
MPIRUN ?= $(BIN)/mpirun
# On a cluster, `make install EXTRAS=dev` leaves out the MPICH wheel, so that the site's MPI is used.
EXTRAS ?= mpich,dev
COMPILE_KERNELS ?= $(BIN)/mpifact compile
OPENMPI_RUN ?= /usr/bin/mpirun.openmpi --allow-run-as-root --oversubscribe
SLOW_MARKERS := slow or accuracy or docs or kill
PARALLEL_PYTEST := $(BIN)/pytest --with-mpi --numprocesses=auto --maxprocesses=4 --dist=worksteal
MPI_PYTEST := $(BIN)/pytest --only-mpi --quiet -p no:cacheprovider

.PHONY: demo install test test-slow test-kill test-mpi test-openmpi test-cluster bench docs lint clean

demo: install
	$(MPIRUN) -n 2 $(BIN)/mpifact dbtf data/departures.tsv --rank=10 -o demo/blocks --force
	$(MPIRUN) -n 2 $(BIN)/mpifact sals data/delays.train.csv --test=data/delays.test.csv -o demo/delays --force

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_OPTIONS) --editable '.[$(EXTRAS)]'
	$(BIN)/python -m compileall -q mpifact
	$(COMPILE_KERNELS)
	touch $@

test: install
	$(PARALLEL_PYTEST) --hypothesis-profile=quick -m "not ($(SLOW_MARKERS) or cluster or mpi)"
	$(MPIRUN) -n 2 $(MPI_PYTEST) -m "mpi and not ($(SLOW_MARKERS))"

# Includes the property tests, with their full number of examples.
test-slow: install
	$(PARALLEL_PYTEST) -m "(slow or accuracy or docs or hypothesis) and not mpi"

# Not in parallel: MPI processes busy-wait, so a job that shares its cores is several times slower.
test-kill: install
	$(BIN)/pytest -m kill

test-mpi: install
	$(MPIRUN) -n 2 $(MPI_PYTEST) -m "mpi and ($(SLOW_MARKERS))"
	$(MPIRUN) -n 3 $(MPI_PYTEST) -m three_processes

# Needs Debian's openmpi-bin.
test-openmpi: install
	MPI4PY_LIBMPI=libmpi.so.40 $(OPENMPI_RUN) -n 2 $(MPI_PYTEST) -m openmpi

# Needs root, and Debian's slurm-wlm, munge, iproute2 and strace.
test-cluster: install
	$(BIN)/pytest -m cluster

# make bench BENCH="speed scale --splatt=PATH"; BENCH=--help lists the parts and the options.
bench: install
	MPIRUN="$(MPIRUN)" $(BIN)/python -m tests.benchmarks $(BENCH)

# Writes the reference pages, and refreshes the output of every example. DOCS=--pictures also retakes the screenshots.
docs: install
	$(BIN)/python -m tests.docs $(DOCS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf .venv demo build dist *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache
