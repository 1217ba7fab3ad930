"""A wheel and a git URL, each installed in a new environment that borrows only the dependencies from this one."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.pages import blocks, page
from tests.helpers.support import ROOT, SCRIPTS, random_arrays

SHIPPED = ("plainrl", "configs", "recipes")


def run(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--wheel-dir"]
    run(sys.executable, "-m", "pip", "wheel", *options, folder, copy_of_checkout(folder))
    return next(folder.glob("*.whl"))


def copy_of_checkout(folder):
    return shutil.copytree(ROOT, folder / "clone", ignore=lambda at, names: names_to_skip(Path(at), names))


def names_to_skip(folder, names):
    if folder == ROOT:
        return [name for name in names if (folder / name).is_dir() and name not in (*SHIPPED, "tests")]
    return {"__pycache__", "released"} & set(names)


def installed(source, home):
    """Runs a line with a new environment activated, in which pip has installed this."""
    venv.create(home, symlinks=True)
    next(home.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"
    run(sys.executable, "-m", "pip", "--python", home / "bin/python", "install", *options, source)
    variables = os.environ | {"PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    return lambda line: run("sh", "-ec", line, env=variables)


@pytest.fixture(scope="module")
def shell(wheel):
    return installed(wheel, wheel.parent / "environment")


@pytest.fixture(scope="module")
def shell_from_git(tmp_path_factory):
    """From a repository of the files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("git")
    clone = copy_of_checkout(folder)
    for words in "init -q", "add .", "-c user.name=Test -c user.email=test@example.com commit -qm Test":
        run("git", *words.split(), cwd=clone)
    return installed(f"git+{clone.as_uri()}", folder / "environment")


def test_the_wheel_holds_the_scripts_the_package_and_the_configs(wheel):
    wanted = {f"{name}.py" for name in SCRIPTS}
    for name in SHIPPED:
        files = [path for path in (ROOT / name).rglob("*") if path.is_file() and "__pycache__" not in path.parts]
        wanted |= {"plainrl/" + path.relative_to(ROOT).as_posix().removeprefix("plainrl/") for path in files}
    with zipfile.ZipFile(wheel) as file:
        assert {name for name in file.namelist() if ".dist-info/" not in name} == wanted


@pytest.mark.long
def test_the_first_command(shell):
    shell("plainrl iql --tau 0.9")
    assert json.loads(next(Path("runs").glob("*/summary.json")).read_text())["eval_return"] > -400


@pytest.mark.long
@pytest.mark.parametrize("source", ["shell", "shell_from_git"])
def test_scripts_and_recipes_launch_and_are_copied(source, request):
    shell = request.getfixturevalue(source)
    assert "/environment/" in shell("python -c 'import plainrl; print(plainrl.__file__)'")
    short = "--steps 20 --eval-episodes 1 --no-compile"
    shell(f"plainrl iql --tau 0.9 {short} --run-dir iql")
    shell("plainrl new ppo_gru")
    assert Path("ppo_gru.py").read_bytes() == (ROOT / "recipes/ppo_gru.py").read_bytes()
    shell(f"python ppo_gru.py {short} --run-dir ppo_gru")
    shell(f"plainrl sac {short} --learning-starts 10 --run-dir sac")
    for name in "iql", "ppo_gru", "sac":
        assert json.loads(Path(name, "args.json").read_text())["algorithm"] == name
    assert "sac" in shell("plainrl evaluate iql sac --episodes 1")
    assert "ppo_gru" in shell("plainrl evaluate ppo_gru --episodes 1")


@pytest.mark.long
def test_a_printed_command_and_a_config_by_name(shell):
    np.savez("data.npz", **random_arrays())
    (printed,) = [line for line in shell("python -m plainrl describe data.npz").splitlines() if "To train" in line]
    assert printed == "To train: plainrl iql --dataset data.npz"
    shell(
        printed.removeprefix("To train: ")
        + " --config iql_paper_antmaze --steps 2 --eval-episodes 1 --no-compile --run-dir paper"
    )
    assert json.loads(Path("paper/args.json").read_text())["tau"] == 0.9


@pytest.mark.long
def test_the_walkthrough_works_as_written(shell):
    """As one program, since a page's Python blocks share their variables."""
    lines = ["import subprocess"]
    for language, code in blocks(page("walkthrough.md")):
        lines.append(code if language == "python" else f"subprocess.run(['sh', '-ec', {code!r}], check=True)")
    Path("page.py").write_text("\n".join(lines))
    shell("python page.py")
    assert list(Path("runs").glob("*/policy.pt2"))
