"""Installation from the wheel and from a git URL."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from django.conf import settings

from tests.docs.new_project import EXAMPLES_SCRIPT, start_project

ROOT = Path(__file__).parents[2]

# Use the installed build backend and dependencies, so that no test needs network access.
PIP_OPTIONS = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]

# The project's `__init__.py`. It blocks imports of the extras, which must be optional.
WITHOUT_EXTRAS = """
import sys
sys.modules.update(celery=None, fakeredis=None, opentelemetry=None)
"""
PRINT_PACKAGE_PATH = """
import distlock
print(distlock.__file__)
"""


def run_command(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Return a new git repository with one commit of the current working tree."""
    repository_directory = tmp_path_factory.mktemp("repository")
    ignore = shutil.ignore_patterns(".git", ".venv", ".*_cache", "__pycache__")
    shutil.copytree(ROOT, repository_directory, ignore=ignore, dirs_exist_ok=True)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=copy"]):
        run_command(*git, *arguments, cwd=repository_directory)
    return repository_directory


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_command(
        sys.executable, "-m", "pip", "wheel", *PIP_OPTIONS, "--wheel-dir", directory, repository
    )
    [wheel] = directory.iterdir()
    return wheel


def test_wheel_contains_exactly_the_distlock_package(wheel, repository):
    with zipfile.ZipFile(wheel) as archive:
        wheel_files = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = [path for path in (repository / "distlock").rglob("*") if path.is_file()]
    assert wheel_files == {path.relative_to(repository).as_posix() for path in files}
    assert {"distlock/py.typed", "distlock/migrations/0001_initial.py"} <= wheel_files
    assert any(name.endswith(".lua") for name in wheel_files)


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_installed_package_runs_the_readme_examples(source, wheel, repository, tmp_path):
    requirement = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    target, project = tmp_path / "installed", tmp_path / "project"
    run_command(
        sys.executable, "-m", "pip", "install", *PIP_OPTIONS, "--target", target, requirement
    )
    project.mkdir()
    start_project(project, settings.DISTLOCK["URL"], __init__=WITHOUT_EXTRAS)

    # `-S` skips the `.pth` file of the checkout's editable install.
    command = [
        sys.executable,
        "-S",
        "manage.py",
        "shell",
        "-c",
        EXAMPLES_SCRIPT + PRINT_PACKAGE_PATH,
    ]
    environment = {"PYTHONPATH": f"{target}:{sysconfig.get_path('purelib')}"}
    output = run_command(*command, cwd=project, env=environment)
    assert output.splitlines()[-1] == str(target / "distlock" / "__init__.py")


def test_changelog_starts_with_the_wheel_version(wheel):
    version = wheel.name.split("-")[1]
    assert (ROOT / "CHANGELOG.md").read_text().startswith(f"# Changelog\n\n## {version}\n")
