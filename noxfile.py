"""A bare ``nox`` lints, type-checks, tests, and builds the docs. ``nox -l`` lists the rest."""

from pathlib import Path

import nox

nox.options.sessions = ["lint", "typecheck", "tests", "doctests", "examples", "docs"]
nox.options.default_venv_backend = "virtualenv"
nox.options.reuse_venv = "yes"

ROOT = Path(__file__).parent
OLDEST_TRANSFORMERS = "5.22.2"


def install(session: nox.Session, *requirements: str) -> None:
    # Asked for first and alone, so that a CPU build which pip is pointed to is the one that it takes.
    session.install("--quiet", "--no-compile", "torch==2.13.0")
    session.install("--quiet", "--no-compile", *requirements)


def run_tests(session: nox.Session) -> None:
    # The test models are too small to share between threads, so each process takes one.
    session.run(
        "pytest",
        "-q",
        "-n",
        "auto",
        "--maxprocesses",
        "4",
        "--dist",
        "loadfile",
        *session.posargs,
        env={"OMP_NUM_THREADS": "1"},
    )


@nox.session
def lint(session: nox.Session) -> None:
    """Style, and that imports only point down the layers."""
    session.install("--quiet", "ruff", "import-linter")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", env={"PYTHONPATH": "src"})


@nox.session
def typecheck(session: nox.Session) -> None:
    """mypy on the source."""
    install(session, "-e", ".", "mypy")
    session.run("mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """The test suite. Add `-- -m "not pretrained"` to download nothing."""
    install(session, "-e", ".[test]")
    run_tests(session)


@nox.session
def doctests(session: nox.Session) -> None:
    """The examples in docstrings and in the README."""
    install(session, "-e", ".[test]")
    session.run("pytest", "-q", "--doctest-modules", "src")
    session.run("pytest", "-q", "-p", "no:doctest", "README.md")


@nox.session
def examples(session: nox.Session) -> None:
    """Each script in examples/."""
    install(session, "-e", ".")
    session.chdir(session.create_tmp())
    for script in sorted((ROOT / "examples").glob("*.py")):
        session.run("python", str(script), silent=True)


@nox.session
def docs(session: nox.Session) -> None:
    """The site, with every page run afresh: a cached build would pass with a broken library."""
    install(session, "-e", ".[docs]")
    session.run(
        "sphinx-build", "-q", "-E", "-T", "-W", "--keep-going", "-b", "html", "docs", "docs/_build/html"
    )


@nox.session
@nox.parametrize("release", [OLDEST_TRANSFORMERS, "newest"], ids=["oldest", "newest"])
def transformers(session: nox.Session, release: str) -> None:
    """The test suite on the oldest and the newest supported transformers."""
    install(session, "-e", ".[test]")
    session.install(
        "--quiet", "--upgrade", "transformers<6" if release == "newest" else f"transformers=={release}"
    )
    run_tests(session)


@nox.session
def bench(session: nox.Session) -> None:
    """Timings beside the peers. See `nox -s bench -- --help`."""
    install(session, "-e", ".[bench]")
    session.run("python", "-m", "benchmarks", *session.posargs)
