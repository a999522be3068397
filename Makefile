# Each target does its own set-up, in $(VENV). All it needs is Python 3.11+ and a C++20 compiler.

PYTHON ?= python3
VENV ?= .venv
# A version to hold JAX to. Give each version a VENV of its own.
JAX ?=
# Passed on to pytest, the demo or the benchmarks.
ARGS ?=

python := $(VENV)/bin/python
pip_install := $(python) -m pip install --quiet --disable-pip-version-check
jax_pin := $(if $(JAX),jax==$(JAX))
build_flags := --config-settings=build-dir=build/native

# Directories are listed so that removing a file also rebuilds.
native_inputs := CMakeLists.txt pyproject.toml jax_mkl/_version.py $(shell find csrc) \
	$(shell find build_support -type f -not -name '*.pyc')

.PHONY: test demo bench bench-peers notebooks lint install wheel clean
.NOTPARALLEL:
.PRECIOUS: $(VENV)/.extra-%

test: $(VENV)/.extra-test install
	$(python) -m pytest $(ARGS)

demo: $(VENV)/.extra-demo install
	$(python) examples/demo.py $(ARGS)

bench: $(VENV)/.extra-bench install
	$(python) -m benchmarks $(ARGS)

bench-peers: $(VENV)/.extra-peers bench

notebooks: $(VENV)/.extra-notebooks install
	PATH="$(abspath $(VENV))/bin:$$PATH" jupyter-execute --inplace notebooks/*.ipynb

lint: $(VENV)/.extra-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(shell find csrc -name '*.cc' -o -name '*.h')

install: $(VENV)/.installed

# auditwheel reads the binaries and gives the wheel the oldest manylinux tag that is true of them.
wheel: $(VENV)/.extra-wheel
	rm -rf build/wheel
	$(python) -m pip wheel --quiet --no-deps $(build_flags) --wheel-dir build/wheel .
	PATH="$(abspath $(VENV))/bin:$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

clean:
	rm -rf build dist $(VENV)

$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or \
		sys.exit("jax_mkl needs Python 3.11 or later: name one, as in make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(pip_install) 'pip>=23.1'
	@touch $@

$(VENV)/.extra-%: pyproject.toml | $(VENV)/.created
	$(python) build_support/requirements.py $* > $@.txt
	$(pip_install) --no-compile --requirement $@.txt $(jax_pin)
	@touch $@

# Editable, so that a change to Python source needs no rebuild. The stamp takes the time at which
# the build began, so that a file saved during it counts as changed.
$(VENV)/.installed: $(native_inputs) | $(VENV)/.created
	@echo "Building the extension, which takes a few minutes the first time."
	@touch $@.new
	$(pip_install) $(build_flags) --editable . $(jax_pin)
	@mv $@.new $@
