# Every target sets up what it needs in .venv, without root. `make help` lists them.

# A Mac's own python3 is too old, and a newer one often has only its full name.
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11 python3.10; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null && echo $$python && break; done)
CONDA = $(shell command -v micromamba || command -v mamba || command -v conda)
VULKAN = $(if $(filter Linux,$(shell uname)),.venv/has-lavapipe)
BIN := .venv/bin
ACTIVATE := . $(BIN)/activate &&
INSTALL = --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'

.PHONY: help setup demo standins test test-hip test-slow test-bare soak bad-hosts lint timings bench-figures bench-renting bench-commands bench-download bench-report bench-card bench-ops bench-edit bench-replay bench-suites constraints

help: ## List the targets
	@awk -F':.*## ' '/^[a-z-]+:.*## / {printf "  %-15s%s\n", $$1, $$2}' Makefile

setup: .venv/has-product ## Make .venv, install Pulumi, sshd and OpenCL where missing, create the stacks
	@$(BIN)/gpubench setup

demo: setup ## Rent this machine for nothing, measure it, and end the rental
	@exec $(BIN)/gpubench run --stacks local

standins: setup .venv/has-dev ## Serve a pretend RunPod and Vast.ai on loopback, to try renting for nothing
	@$(ACTIVATE) exec python -m tests.standins

test: setup .venv/has-dev .venv/has-torch $(VULKAN) ## Run the tests
	$(ACTIVATE) pytest -n auto --dist loadfile -m 'not slow and not hip'

test-hip: setup .venv/has-dev .venv/has-rocm ## Compile every kernel for gfx942 and gfx1100 (fetches AMD's compiler with conda)
	$(ACTIVATE) pytest -n auto -m hip

test-slow: setup .venv/has-dev .venv/has-torch ## Run the long tests
	$(ACTIVATE) pytest -m slow --timeout 3600

test-bare: setup .venv/has-dev ## Boot a pod in a bare Debian root file system (needs root and debootstrap)
	$(ACTIVATE) pytest -m slow --timeout 3600 tests/docker/test_bare_root.py

soak: setup .venv/has-dev ## Run 1,000 seeded schedules of cloud faults and kills
	$(ACTIVATE) python -m tests.infra.rental.soak 1000

bad-hosts: setup .venv/has-dev ## Make 200 seeded runs on stand-ins where a third of the hosts are bad
	$(ACTIVATE) python -m tests.infra.rental.bad_hosts 200

lint: .venv/has-dev ## Check style, types and who imports whom
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python .ci/imports.py
	$(BIN)/mypy

timings: setup .venv/has-dev .venv/has-torch ## Time every command through each interface, and over a link with 150 ms of delay
	$(ACTIVATE) python -m tests.bench.timings

bench-report: .venv/has-dev ## Time the report, its page and the history up to 10,000 runs; count the steps found in seeded histories
	$(ACTIVATE) python -m tests.bench.results.time_report && python -m tests.bench.results.histories

bench-download: setup .venv/has-dev ## Time downloads beside tar over ssh (takes 15 minutes and 40 GB of disk)
	$(ACTIVATE) python -m tests.infra.remote.benchmark

bench-commands: setup .venv/has-dev ## Time what the harness adds to a user's command: its start, output, files and repeats
	$(ACTIVATE) python -m tests.harness.command.time_commands

bench-figures: .venv/has-dev ## Time the reading of large outputs; simulate the verdict of --fail-if-slower
	$(ACTIVATE) python -m tests.harness.command.benchmark && python -m tests.bench.results.simulate

bench-renting: setup .venv/has-dev ## Time preview, up and destroy against an instant stand-in
	$(ACTIVATE) python -m tests.infra.pulumi.benchmark

bench-card: ## On an NVIDIA card, in a Python that has CuPy: our kernels and suites beside their peers
	python -m tests.on_card $(TOPICS)

bench-ops: ## On an NVIDIA card, in a Python that has PyTorch: the timer and the gate beside their peers
	python -m tests.harness.ops.benchmark $(if $(KERNELBENCH),--kernelbench $(KERNELBENCH))

bench-edit: setup .venv/has-dev ## Time an edit's way to a pod 150 ms away, and the output's way back
	$(ACTIVATE) python -m tests.bench.run.time_edit

bench-replay: .venv/has-dev ## Feed an H100's recorded samples through today's timing loop: seconds by stage, and moved figures
	$(ACTIVATE) python -m tests.harness.measure.replay

bench-suites: setup .venv/has-dev ## Time the suites on this machine, now and at the commit REF
	$(ACTIVATE) python -m tests.harness.run.time_suites $(or $(REF),HEAD)

constraints: $(BIN)/uv ## Pin the libraries again, for Python 3.10 and later
	$(BIN)/uv pip compile pyproject.toml --quiet --all-extras --universal --python-version 3.10 \
		--no-header --no-annotate --output-file constraints.txt

$(BIN)/uv:
	$(if $(PYTHON),,$(error Found no Python 3.10 or later. Name one: make PYTHON=/path/to/python))
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

.venv/has-product: EXTRAS = cpu
.venv/has-dev: EXTRAS = cpu,dev,command
.venv/has-dev: | .venv/has-product
.venv/has-slangpy: EXTRAS = vulkan
.venv/has-slangpy: | .venv/has-dev

# uv is several times quicker, but only pip reads the mirror that a pip.conf names.
.venv/has-product .venv/has-dev .venv/has-slangpy: pyproject.toml constraints.txt | $(BIN)/uv
	UV_SYSTEM_CERTS=1 $(BIN)/uv pip install --python $(BIN)/python $(INSTALL) || $(BIN)/python -m pip install $(INSTALL)
	@touch $@

# Only the tests of ops need it. It is no dependency of gpubench, so it stays out of constraints.txt.
.venv/has-torch: | .venv/has-dev
	$(BIN)/python -m pip install --quiet --disable-pip-version-check torch==2.13.0
	@touch $@

# PyPI has no hiprtc, and Debian's predates these cards.
.venv/has-rocm: | .venv/has-dev
	$(if $(CONDA),,$(error AMD's compiler comes from conda-forge. Install micromamba, mamba or conda))
	rm -rf .venv/rocm
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/.venv/rocm --override-channels --channel conda-forge \
		hip-runtime-amd=6.3.3
	@touch $@

# Vulkan on the CPU. Without conda the system's own serves, if it is newer than Debian 12's.
.venv/has-lavapipe: | .venv/has-slangpy
	rm -rf .venv/lavapipe
	$(if $(CONDA),$(CONDA) create --quiet --yes --prefix $(CURDIR)/.venv/lavapipe --override-channels \
		--channel conda-forge mesa-lavapipe=26)
	@touch $@
