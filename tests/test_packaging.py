"""The installed native package, and the scripts that obtain and bundle oneDNN."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
import types
from pathlib import Path

import pytest

import jax_mkl
import jax_mkl_native
from build_support import bundle, dependencies, routes
from build_support.tools import BuildError, run

ROOT = Path(__file__).resolve().parent.parent
NATIVE = Path(jax_mkl_native.__file__).resolve().parent

# Stands in for another oneDNN. It reports version 3.99.0.
OTHER_ONEDNN = """
static const int version[16] = {3, 99, 0};
extern "C" const int* dnnl_version() { return version; }
"""


def python(code, cwd):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(NATIVE.parent)])}
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def symbols(library, which):
    listing = run("nm", "--dynamic", "--portability", which, library)
    return {line.split()[0] for line in listing.splitlines()}


def write_headers(prefix, major=3, runtime="THREADPOOL"):
    headers = prefix / "include/oneapi/dnnl"
    headers.mkdir(parents=True, exist_ok=True)
    (headers / "dnnl_version.h").write_text(f"#define DNNL_VERSION_MAJOR {major}\n")
    (headers / "dnnl_config.h").write_text(f"#define DNNL_CPU_RUNTIME DNNL_RUNTIME_{runtime}\n")


@pytest.fixture
def prefix(tmp_path, monkeypatch):
    """An installation of the other oneDNN."""
    # patchelf is in the environment that runs the tests, which need not be activated.
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    prefix = tmp_path / "other onednn"
    write_headers(prefix)
    (prefix / "lib").mkdir()
    source = tmp_path / "other.cc"
    source.write_text(OTHER_ONEDNN)
    options = ["-shared", "-fPIC", "-Wl,-soname,libdnnl.so.3"]
    run(os.environ.get("CXX", "c++"), *options, source, "-o", prefix / "lib/libdnnl.so.3")
    return prefix


def unreachable(_scratch):
    raise BuildError("no network")


def test_native_package_describes_itself_without_loading_the_extension(tmp_path):
    code = """
import sys, jax_mkl_native as native
print(native.__version__, native.ONEDNN_SOURCE, "jax_mkl_native._extension" in sys.modules)
"""
    version, source, loaded = python(code, tmp_path).split()
    assert (version, loaded) == (jax_mkl.info()["jax_mkl"], "False")
    assert source in ("conda-forge", "JAX_MKL_DNNL_ROOT", "pypi")


def test_another_onednn_loaded_globally_does_not_stand_in_for_ours(prefix, tmp_path):
    code = f"""
import ctypes
ctypes.CDLL({str(prefix / "lib/libdnnl.so.3")!r}, ctypes.RTLD_GLOBAL)
from jax_mkl_native import _extension
print(_extension.facts()["onednn"])
"""
    assert python(code, tmp_path) == jax_mkl.info()["onednn"] != "3.99.0"


def test_only_private_names_cross_between_our_libraries():
    extension = jax_mkl_native._extension.__file__
    assert symbols(extension, "--defined-only") == {"PyInit__extension"}
    exported = symbols(NATIVE / bundle.ONEDNN, "--defined-only")
    assert all(name.startswith("jax_mkl_") for name in exported)
    imported = {name for name in symbols(extension, "--undefined-only") if "dnnl" in name}
    assert "jax_mkl_dnnl_primitive_execute" in imported
    assert imported <= exported


def test_licences_ship_with_what_they_cover():
    expected = {"nanobind.txt": "Wenzel Jakob", "robin-map.txt": "MIT License"}
    if jax_mkl_native.ONEDNN_SOURCE != "JAX_MKL_DNNL_ROOT":
        expected |= {"onednn/LICENSE": "Apache License", "onednn/THIRD-PARTY-PROGRAMS": "Xbyak"}
    if jax_mkl_native.ONEDNN_SOURCE == "conda-forge":
        expected["libstdc++/GPL-3.0.txt"] = "GNU GENERAL PUBLIC LICENSE"
        expected["libstdc++/RUNTIME.LIBRARY.EXCEPTION"] = "GCC RUNTIME LIBRARY EXCEPTION"
    for name, words in expected.items():
        assert words.lower() in (NATIVE / "licenses" / name).read_text().lower()
        assert name in (ROOT / "NOTICE").read_text()


def test_headers_requirement_and_ci_agree_on_the_oldest_jax():
    oldest = dependencies.OLDEST_JAXLIB
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert f"jax>={oldest}" in settings["project"]["dependencies"]
    build_requirements = settings["tool"]["scikit-build"]["build"]["requires"]
    assert f"jaxlib=={oldest}" in [line.partition(";")[0] for line in build_requirements]
    assert f" JAX={oldest} " in (ROOT / ".ci/run").read_text()


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, ["conda-forge", "pypi"]),
        ({"JAX_MKL_DNNL_ROOT": "", "JAX_MKL_DNNL_SOURCE": ""}, ["conda-forge", "pypi"]),
        ({"JAX_MKL_DNNL_SOURCE": "pypi"}, ["pypi"]),
        ({"JAX_MKL_DNNL_ROOT": "/opt/dnnl", "JAX_MKL_DNNL_SOURCE": "pypi"}, ["JAX_MKL_DNNL_ROOT"]),
    ],
)
def test_order_of_routes(environment, expected):
    assert list(routes.choose(environment)) == expected


@pytest.mark.parametrize("variable", ["JAX_MKL_DNNL_ROOT", "JAX_MKL_DNNL_SOURCE"])
def test_bad_setting_is_named(variable):
    with pytest.raises(BuildError, match=f"{variable} must be .* got 'elsewhere'"):
        routes.choose({variable: "elsewhere"})


def test_falls_back_to_the_next_route_and_makes_a_private_copy(prefix, tmp_path, capsys):
    destination = tmp_path / "bundled"
    dependencies.obtain_onednn(destination, {"conda-forge": unreachable, "pypi": lambda _: prefix})
    assert (destination / "source").read_text() == "pypi"
    assert "conda-forge: no network" in capsys.readouterr().err
    library = destination / "lib" / bundle.ONEDNN
    assert run("patchelf", "--print-soname", library).strip() == bundle.ONEDNN
    assert run("patchelf", "--print-rpath", library).strip() == "$ORIGIN"
    version = ctypes.CDLL(str(library)).jax_mkl_dnnl_version
    version.restype = ctypes.POINTER(ctypes.c_int)
    assert version()[:2] == [3, 99]


def test_failure_gives_every_reason_and_what_to_do(tmp_path):
    with pytest.raises(BuildError) as failure:
        dependencies.obtain_onednn(tmp_path, {"conda-forge": unreachable, "pypi": unreachable})
    for words in ("conda-forge: no network", "pypi: no network", "DNNL_ROOT", "NO_EXTENSION=1"):
        assert words in str(failure.value)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, r"dnnl_version\.h does not exist"),
        (lambda prefix: write_headers(prefix, major=2), r"oneDNN 2\.x, and 3\.x is needed"),
        (lambda prefix: write_headers(prefix, runtime="SYCL"), "DNNL_CPU_RUNTIME=SYCL"),
        (lambda prefix: shutil.rmtree(prefix / "lib"), r"no lib/libdnnl\.so\.3"),
        (
            lambda prefix: run("patchelf", "--add-needed", "gone.so", prefix / "lib/libdnnl.so.3"),
            r"does not load on this system: .*gone\.so",
        ),
    ],
)
def test_unusable_root_is_refused(prefix, tmp_path, spoil, message):
    spoil(prefix)
    candidates = routes.choose({"JAX_MKL_DNNL_ROOT": str(prefix)})
    with pytest.raises(BuildError, match=message):
        dependencies.obtain_onednn(tmp_path / "bundled", candidates)
    assert not (tmp_path / "bundled").exists()


def test_download_with_the_wrong_checksum_is_refused(tmp_path, monkeypatch):
    async def download_and_extract(*_):
        return hashlib.sha256(b"tampered").digest(), b""

    rattler = types.SimpleNamespace(
        Channel=lambda name: types.SimpleNamespace(base_url=name),
        Client=types.SimpleNamespace(default_client=lambda timeout: None),
        download_and_extract=download_and_extract,
    )
    monkeypatch.setitem(sys.modules, "rattler", rattler)
    monkeypatch.setitem(sys.modules, "rattler.package_streaming", rattler)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    with pytest.raises(BuildError, match=r"onednn-.* has SHA-256 \w+, expected \w+"):
        routes.from_conda_forge(tmp_path)


def test_dependencies_are_obtained_again_only_after_a_change_or_a_failure(tmp_path):
    directory, filled = tmp_path / "onednn", []
    for key in "aab":
        dependencies.refresh(directory, key, lambda d, key=key: (d.mkdir(), filled.append(key)))
    with pytest.raises(BuildError, match="no network"):
        dependencies.refresh(directory, "c", unreachable)
    dependencies.refresh(directory, "b", lambda d: (d.mkdir(), filled.append("b")))
    assert filled == ["a", "b", "b"]
