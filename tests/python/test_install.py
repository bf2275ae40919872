"""What `cmake --install` writes is enough to build programs, wherever it is moved."""

import os
import subprocess

import pytest

# A program cannot link the sanitizers' build without their flags.
pytestmark = pytest.mark.slow

PROGRAM = """
#include <stdio.h>
#include <isobit/train.h>

int main(void)
{
    printf("isobit %s, arithmetic version %d\\n", iso_version(), iso_arithmetic_version());
    return iso_report("missing", "missing/page.html") == ISO_OK;
}
"""
PROJECT = """
cmake_minimum_required(VERSION 3.22)
project(user C)
find_package(isobit 0.1 REQUIRED)
foreach(kind isobit static)
  add_executable(with_${kind} main.c)
  target_link_libraries(with_${kind} isobit::${kind})
endforeach()
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def prefix(isobit, tmp_path_factory):
    root = tmp_path_factory.mktemp("install")
    run("cmake", "--install", isobit.path.parent, "--prefix", root / "first")
    return (root / "first").rename(root / "moved")


def test_only_iso_symbols_are_exported(prefix):
    for name, table in (("libisobit.so", "--dynamic"), ("libisobit.a", "--extern-only")):
        lines = run("nm", table, "--defined-only", "--print-file-name", next(prefix.rglob(name))).splitlines()
        symbols = [line.split()[-1] for line in lines]
        assert "iso_train" in symbols
        assert [symbol for symbol in symbols if not symbol.startswith("iso_")] == []


def test_programs_build_with_cmake_and_pkg_config(prefix, tmp_path):
    (tmp_path / "main.c").write_text(PROGRAM)
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    run("cmake", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}", ".", cwd=tmp_path)
    run("cmake", "--build", ".", cwd=tmp_path)
    libraries = next(prefix.rglob("libisobit.so")).parent
    search = {**os.environ, "PKG_CONFIG_PATH": str(libraries / "pkgconfig")}
    flags = run("pkg-config", "--cflags", "--libs", "isobit", env=search).split()
    run("cc", "main.c", *flags, f"-Wl,-rpath,{libraries}", "-o", "with_flags", cwd=tmp_path)
    version = run(prefix / "bin/isobit", "--version")
    for program in ("with_isobit", "with_static", "with_flags"):
        assert run(tmp_path / program, cwd=tmp_path) == version
