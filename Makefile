# Each target does its own set-up, in $(VENV). All it needs is Python 3.11+ and a C++20 compiler.

PYTHON ?= python3
VENV ?= .venv
# A version to hold JAX to. Give each version a VENV of its own.
JAX ?=
# Passed on to pytest, the demo, the benchmarks or the notebooks.
ARGS ?=

python := $(VENV)/bin/python
with_venv := PATH="$(abspath $(VENV))/bin:$$PATH"
pip_install := $(python) -m pip install --quiet --disable-pip-version-check
jax_pin := $(if $(JAX),jax==$(JAX))
BUILD ?= build/native
build_flags := --config-settings=build-dir=$(BUILD)

# Directories are listed so that removing a file also rebuilds.
native_inputs := CMakeLists.txt pyproject.toml jax_mkl/_version.py $(shell find csrc) \
	$(shell find build_support -type f -not -name '*.pyc')

.PHONY: test demo bench bench-peers notebooks notebooks-short stress sanitize lint install wheel clean
.NOTPARALLEL:
.PRECIOUS: $(VENV)/.extra-%

test: $(VENV)/.extra-test install
	$(python) -m pytest $(ARGS)

demo: $(VENV)/.extra-demo install
	$(python) examples/demo.py $(ARGS)

bench: $(VENV)/.extra-bench install
	$(python) -m benchmarks $(ARGS)

# The peers get an environment of their own, so that their requirements cannot hold JAX back.
bench-peers: $(VENV)/.extra-bench install
	$(MAKE) --no-print-directory VENV=$(VENV)-peers JAX= $(VENV)-peers/.extra-peers
	$(python) -m benchmarks --peer-python $(VENV)-peers/bin/python $(ARGS)

notebooks: $(VENV)/.extra-notebooks install
	$(with_venv) $(python) notebooks/run.py $(ARGS)

notebooks-short: $(VENV)/.extra-notebooks install
	$(with_venv) $(python) notebooks/run.py --short $(ARGS)

stress: $(VENV)/.extra-test install sanitize
	JAX_MKL_STRESS=1 $(python) -m pytest -s tests/scale/test_stress.py

# Python is not built with the sanitizers, so their runtime has to be loaded first.
sanitizers := -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize:
	CXXFLAGS="$(sanitizers)" CMAKE_ARGS=-DCMAKE_CXX_FLAGS_RELEASE=-O1 $(MAKE) --no-print-directory \
		VENV=$(VENV)-sanitized BUILD=build/sanitized $(VENV)-sanitized/.extra-test install
	JAX_MKL_STRESS=1 ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(VENV)-sanitized/bin/python -m pytest --capture=sys -m "kernel or wrong_calls" tests $(ARGS)

lint: $(VENV)/.extra-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(shell find csrc tests -name '*.cc' -o -name '*.h')

install: $(VENV)/.installed

wheel: $(VENV)/.extra-wheel
	rm -f dist/*.whl
	$(python) -m pip wheel --quiet --no-deps $(build_flags) --wheel-dir dist .
	$(with_venv) $(python) -m build_support.manylinux repair --wheel-dir dist dist/*.whl
	rm dist/*-linux_*.whl

clean:
	rm -rf build dist $(VENV) $(VENV)-peers $(VENV)-sanitized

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
