# Each target does its own set-up, in $(VENV). All it needs is Python 3.11+ and a C++20 compiler.

PYTHON ?= python3
# A version to hold JAX to, or `newest`. Without it, JAX is the newest that the extras allow.
JAX ?=
newest := $(filter newest,$(JAX))
VENV ?= .venv$(if $(newest),-newest)
# Passed on to pytest, the demo, the sweep, the benchmarks or the notebooks.
ARGS ?=

python := $(VENV)/bin/python
with_venv := PATH="$(abspath $(VENV))/bin:$$PATH"
pip_install := $(python) -m pip install --quiet --disable-pip-version-check
jax_version := $(filter-out newest,$(JAX))
# The extras are resolved under this ceiling and their own. `install` then raises JAX past theirs.
jax_ceiling := $(if $(jax_version),'jax<=$(jax_version)')
BUILD ?= build/native
build_flags := --config-settings=build-dir=$(BUILD)

# Lets the tests skip a library that lags behind JAX: see tests/libraries.py.
export JAX_MKL_TEST_NEWEST_JAX := $(newest)

# Directories are listed so that removing a file also rebuilds.
native_inputs := CMakeLists.txt pyproject.toml jax_mkl/_version.py $(shell find csrc) \
	$(shell find build_support -type f -not -name '*.pyc' -not -name constraints.txt)

.PHONY: test demo bench bench-peers notebooks notebooks-short stress lint install wheel clean
.PHONY: bench-accuracy peers sanitize sanitize-short sweep
.PHONY: sdist release-wheels test-install lint-workflows
.NOTPARALLEL:
.PRECIOUS: $(VENV)/.extra-%

test: $(VENV)/.extra-test install
	$(python) -m pytest $(ARGS)

demo: $(VENV)/.extra-demo install
	$(python) examples/demo.py $(ARGS)

bench: $(VENV)/.extra-bench install
	$(python) -m benchmarks $(ARGS)

# Without ARGS it runs every suite, and rewrites the tables of the manual.
bench-peers: $(VENV)/.extra-bench install peers
	$(python) -m benchmarks$(if $(ARGS),,.manual) --peer-python $(VENV)-peers/bin/python $(ARGS)

bench-accuracy: $(VENV)/.extra-accuracy install peers
	$(python) -m benchmarks.accuracy --peer-python $(VENV)-peers/bin/python $(ARGS)

# The peers get an environment of their own, so that their requirements cannot hold JAX back.
peers:
	$(MAKE) --no-print-directory VENV=$(VENV)-peers JAX= $(VENV)-peers/.openvino

notebooks: $(VENV)/.extra-notebooks install
	$(with_venv) $(python) notebooks/run.py $(ARGS)

notebooks-short: $(VENV)/.extra-notebooks install
	$(with_venv) $(python) notebooks/run.py --short $(ARGS)

sweep: install
	$(python) -m jax_mkl.sweep $(ARGS)

stress: $(VENV)/.extra-test install sanitize
	JAX_MKL_STRESS=1 $(python) -m pytest -s tests/scale/test_stress.py

# Python is not built with the sanitizers, so their runtime has to be loaded first.
with_sanitizers = ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)"
sanitizers := -fsanitize=address,undefined -fno-sanitize-recover=all
# A third of the time to compile, for slower code and no check of use after the end of a scope.
cheaply := --param=asan-instrumentation-with-call-threshold=0 -fno-sanitize-address-use-after-scope

sanitize: $(VENV)/.extra-test $(VENV)-sanitized/.borrows
	CXXFLAGS="$(sanitizers)" CMAKE_ARGS=-DCMAKE_CXX_FLAGS_RELEASE=-O1 \
		$(MAKE) --no-print-directory VENV=$(VENV)-sanitized BUILD=build/sanitized install
	JAX_MKL_STRESS=1 $(with_sanitizers) \
		$(VENV)-sanitized/bin/python -m pytest --capture=sys -m "kernel or wrong_calls" tests $(ARGS)

sanitize-short: $(VENV)/.extra-test $(VENV)-sanitized-short/.borrows
	CXXFLAGS="$(sanitizers) $(cheaply)" \
		CMAKE_ARGS="-DCMAKE_CXX_FLAGS_RELEASE=-Og -DJAX_MKL_ONE_ISA_ONLY=ON" \
		$(MAKE) --no-print-directory VENV=$(VENV)-sanitized-short BUILD=build/sanitized-short install
	$(with_sanitizers) $(VENV)-sanitized-short/bin/python -m jax_mkl --check
	$(with_sanitizers) $(VENV)-sanitized-short/bin/python -m pytest --capture=sys -m wrong_calls \
		$$(grep -rl --include='test_*.py' mark.wrong_calls tests) $(ARGS)

lint: $(VENV)/.extra-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(shell find csrc tests -name '*.cc' -o -name '*.h')

install: $(VENV)/.installed
	$(if $(JAX),$(pip_install) --no-compile $(if $(newest),--upgrade jax,jax==$(JAX)))

wheel: $(VENV)/.extra-wheel
	rm -f dist/*.whl
	$(python) -m pip wheel --quiet --no-deps $(build_flags) --wheel-dir dist .
	$(with_venv) $(python) -m build_support.manylinux repair --wheel-dir dist dist/*.whl
	rm dist/*-linux_*.whl

sdist: $(VENV)/.extra-release
	rm -f dist/*.tar.gz
	$(python) -m build --sdist --outdir dist

# From the source distribution, so that a file missing from it fails the build.
release-wheels: sdist
	$(python) -m cibuildwheel --output-dir dist dist/*.tar.gz

test-install: $(VENV)/.extra-wheel sdist
	$(with_venv) $(python) -m build_support.check_installs dist/*.tar.gz $(ARGS)

ACTIONLINT ?= $(or $(shell command -v actionlint),build/actionlint/bin/actionlint)
lint-workflows: $(VENV)/.extra-release $(ACTIONLINT)
	$(ACTIONLINT)
	$(python) -m cibuildwheel --print-build-identifiers --platform linux --archs x86_64,aarch64
	$(python) -m cibuildwheel --print-build-identifiers --platform macos --archs arm64

build/actionlint/bin/actionlint:
	micromamba create --yes --quiet --prefix $(abspath build/actionlint) --channel conda-forge actionlint

clean:
	rm -rf build dist $(VENV) $(VENV)-peers $(VENV)-sanitized $(VENV)-sanitized-short

include build_support/arm/targets.mk

$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or \
		sys.exit("jax_mkl needs Python 3.11 or later: name one, as in make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(pip_install) 'pip>=23.1'
	@touch $@

# An environment for another build of the extension, which finds all other packages in $(VENV).
site_packages := -c 'import site; print(site.getsitepackages()[0])'
$(VENV)-%/.borrows: $(VENV)/.created
	$(python) -m venv --clear --without-pip $(@D)
	$(python) $(site_packages) > "$$($(@D)/bin/python $(site_packages))/borrowed.pth"
	@touch $(@D)/.created $@

$(VENV)/.extra-%: pyproject.toml build_support/constraints.txt | $(VENV)/.created
	$(python) build_support/requirements.py $* > $@.txt
	$(pip_install) --no-compile --requirement $@.txt $(jax_ceiling)
	@touch $@

# Without its requirements: NumPy is there already, and the other one reports usage.
$(VENV)/.openvino: $(VENV)/.extra-peers
	$(pip_install) --no-compile --no-deps openvino
	@touch $@

# Editable, so that a change to Python source needs no rebuild. The stamp takes the time at which
# the build began, so that a file saved during it counts as changed. PIP_COMPILE reaches the
# environment that pip makes for each build, whose SciPy and NumPy are never imported.
$(VENV)/.installed: $(native_inputs) | $(VENV)/.created
	@echo "Building the extension, which takes a few minutes the first time."
	@touch $@.new
	PIP_COMPILE=0 $(pip_install) $(build_flags) --editable . $(jax_ceiling)
	@mv $@.new $@
