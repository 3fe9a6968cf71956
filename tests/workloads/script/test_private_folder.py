"""A trial's view shows all that the working folder holds, and no write through it reaches an original."""

import contextlib
import os
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

NOBODY = 65534
PROGRAM = Path(__file__).with_name("in_a_view.py")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the guards that are tested are Linux's")
both_guards = pytest.mark.parametrize("guard", ["seccomp", "copy"])


@pytest.fixture
def work():
    """A working folder whose `data` is too big to be made real at the start. Any user can reach it."""
    with tempfile.TemporaryDirectory() as top:
        files = [f"work/data/{kind}/{n}.jpg" for kind in ("cats", "dogs") for n in range(50)]
        files += [f"work/data/{n}.txt" for n in range(30)]
        for name in [*files, "work/scores.csv", "input/a/1.jpg", "beside/old.txt"]:
            Path(top, name).parent.mkdir(parents=True, exist_ok=True)
            Path(top, name).write_text("original")
        yield Path(top, "work").resolve()


def originals(work):
    paths = [path for path in work.parent.rglob("*") if ".orchestrator" not in path.parts]
    files = [path for path in paths if path.is_file()]
    contents = {file: (file.read_bytes(), file.stat().st_mode, file.stat().st_mtime_ns) for file in files}
    return set(paths), contents


def in_a_view(work, code, guard="seccomp", as_nobody=False, status=0):
    """Runs in a process of its own, since no guard can be removed. The originals must not change."""
    user = os.getuid()
    if as_nobody and user == 0:
        user = NOBODY
        for path in (work.parent, *work.parent.rglob("*")):
            os.chown(path, user, user, follow_symlinks=False)
    before = originals(work)
    command = [sys.executable, PROGRAM, guard, str(user), code]
    done = subprocess.run(command, cwd=work, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == status, done.stderr
    assert originals(work) == before
    return done


def make_database(path, rows):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("create table t (v)")
        database.executemany("insert into t values (?)", [("x" * 100,)] * rows)


def test_walking_finds_every_file_and_makes_no_link_for_it(work):
    code = """
import glob, io, shutil, tarfile
print(len(list(Path("data").rglob("*.jpg"))), sum(len(names) for _, _, names in os.walk("data")))
print(len(glob.glob("**/*.jpg", recursive=True)), len(list(Path("../input").rglob("*.jpg"))))
with tarfile.open(fileobj=io.BytesIO(), mode="w") as archive:
    archive.add(".")
    print(sum(member.isfile() for member in archive.getmembers()))
print(Path("data").is_symlink(), Path("data/cats").resolve() == Path.cwd() / "data/cats")
"""
    assert in_a_view(work, code).stdout.split() == ["100", "130", "100", "1", "131", "False", "True", "WROTE"]
    assert (work / ".orchestrator/trials/sweep/0" / work.relative_to("/") / "data").is_symlink()


@both_guards
def test_writes_from_threads_through_resolved_paths_and_after_chdir_stay_in_the_view(work, guard):
    code = """
from concurrent.futures import ThreadPoolExecutor
files = [Path(f"data/{kind}/{n}.jpg") for n in range(50) for kind in ("cats", "dogs")]
list(ThreadPoolExecutor(4).map(lambda file: file.write_text("new"), files))
os.chdir(ORIGINAL)
Path("scores.csv").resolve().write_text("new")
os.chdir("../beside")
Path("old.txt").write_text("new")
print(Path("old.txt").read_text(), Path("../work/data/dogs/7.jpg").read_text())
"""
    shown, _, written = in_a_view(work, code, guard).stdout.partition("WROTE")
    assert shown.split() == ["new", "new"]
    assert len(written.split()) == 102


@both_guards
@pytest.mark.parametrize("as_nobody", [False, True])
def test_other_programs_and_c_code_write_delete_and_rename_in_private(work, guard, as_nobody):
    code = """
import ctypes, shutil
assert not os.system('''set -e
echo -n " and more" >> data/cats/1.jpg
echo -n new > data/dogs/new.jpg
rm data/cats/2.jpg
mv data/cats/3.jpg data/cats/4.jpg
chmod 600 data/5.txt
sed -i s/original/edited/ scores.csv
ln data/dogs/6.jpg second-name && echo -n changed > second-name
cd data/dogs && mkdir more && truncate -s 4 7.jpg''')
libc = ctypes.PyDLL(None)  # which keeps the GIL, as h5py does
libc.write(libc.creat(b"data/1.txt", 0o644), b"native", 6)
for name in ("data/cats/1.jpg", "data/dogs/7.jpg", "scores.csv", "data/1.txt"):
    print(Path(name).read_text())
print(len(os.listdir("data/cats")), len(os.listdir("data/dogs")))
os.rename("data/cats", "data/lions")
shutil.rmtree("data/dogs")
print(sorted(name for name in os.listdir("data") if "." not in name), len(os.listdir("data/lions")))
"""
    lines = in_a_view(work, code, guard, as_nobody).stdout.splitlines()
    assert lines[:6] == ["original and more", "orig", "edited", "native", "48 52", "['lions'] 48"]
    assert {"data/1.txt", "data/lions/1.jpg", "scores.csv"} <= set(lines[6].split())
    assert "data/2.txt" not in lines[6].split()


def test_cp_and_mv_put_new_files_in_a_big_folder(work):
    done = in_a_view(work, "assert not os.system('touch a b; cp a data/cats/; mv b data/dogs')")
    assert done.stdout.split() == ["WROTE", "a", "data/cats/a", "data/dogs/b"]


@both_guards
def test_pyarrow_sqlite_and_h5py_change_copies(work, guard):
    h5py = pytest.importorskip("h5py")
    with h5py.File(work / "data/arrays.h5", "w") as file:
        file["old"] = 1
    make_database(work / "data/rows.db", 3)
    make_database(work / "data/only-read.db", 3)
    code = """
import h5py, sqlite3, pyarrow as pa
with pa.OSFile("data/1.txt", "w") as file:
    file.write(b"arrow")
with h5py.File("data/arrays.h5", "a") as file:
    file["new"] = 2
    print(*file)
for name in ("rows", "new"):
    with sqlite3.connect(f"data/{name}.db") as database:
        database.execute("create table if not exists t (v)")
        database.execute("insert into t values (1)")
for name in ("rows", "new", "only-read"):
    print(*sqlite3.connect(f"data/{name}.db").execute("select count(*) from t").fetchone())
"""
    written = ["WROTE", "data/1.txt", "data/arrays.h5", "data/new.db", "data/rows.db"]
    assert in_a_view(work, code, guard).stdout.split() == ["new", "old", "4", "1", "3", *written]


def test_a_large_database_is_read_in_place_and_a_write_to_it_is_named(work):
    make_database(work / "data/big.db", 2000)
    connect = "import sqlite3; database = sqlite3.connect('data/big.db')\n"
    done = in_a_view(work, connect + "print(*database.execute('select count(*) from t').fetchone())")
    assert done.stdout.split() == ["2000", "WROTE"]
    done = in_a_view(work, connect + "database.execute('delete from t')", status=1)
    assert f"error: The script tried to use {work}/data/big.db" in done.stderr


@pytest.mark.parametrize(
    ("guard", "code", "name"),
    [
        ("seccomp", "os.system(f'echo new > {ORIGINAL}/scores.csv')", "scores.csv"),
        ("seccomp", "os.system(f'cd {ORIGINAL}/data; touch new.jpg')", "data/new.jpg"),
        ("seccomp", "os.system(f'rm -rf {ORIGINAL}/data/cats')", "data/cats/"),
        ("seccomp", "os.system(f'ln {ORIGINAL}/scores.csv mine; echo new > mine')", "scores.csv"),
        ("seccomp", "Path('a').touch(); os.rename('a', ORIGINAL / 'scores.csv')", "scores.csv"),
        ("seccomp", "Path('scores.csv').write_text('new'); open(ORIGINAL / 'scores.csv')", "scores.csv"),
        ("copy", "open(ORIGINAL / 'scores.csv', 'w')", "scores.csv"),
        ("copy", "os.remove(ORIGINAL / 'data/1.txt')", "data/1.txt"),
    ],
)
def test_a_write_by_an_absolute_path_fails_the_trial_even_if_the_script_goes_on(work, guard, code, name):
    done = in_a_view(work, code, guard, as_nobody=True, status=1)
    assert f"error: The script tried to use {work}/{name}" in done.stderr


def test_reading_by_an_absolute_path_and_writing_outside_the_working_folder_are_allowed(work, tmp_path):
    code = f"""
os.makedirs(ORIGINAL / "data/cats", exist_ok=True)
print((ORIGINAL / "scores.csv").read_text(), flush=True)
Path("{tmp_path}/shared.txt").write_text("shared")
os.system("echo shown > /dev/stdout; echo hidden > /dev/null")
"""
    assert in_a_view(work, code).stdout.split() == ["original", "shown", "WROTE"]
    assert (tmp_path / "shared.txt").read_text() == "shared"


def test_the_users_and_the_scripts_links_show_what_the_trial_writes(work):
    (work / "pets").symlink_to("data/cats")
    (work / "elsewhere").symlink_to(work.parent / "input")
    code = """
Path("data/cats/1.jpg").write_text("first")
os.symlink("data/dogs", "latest")
Path("latest/1.jpg").write_text("second")
os.system("echo -n third > elsewhere/a/1.jpg")
print(*(Path(name, "1.jpg").read_text() for name in ("pets", "data/dogs", "elsewhere/a")))
print(os.path.islink("pets"), os.path.islink("latest"))
"""
    assert in_a_view(work, code).stdout.split()[:5] == ["first", "second", "third", "True", "True"]


def test_a_killed_trial_finds_its_files_again(work):
    in_a_view(work, "os.system('echo -n mine > data/1.txt; rm data/2.txt'); os._exit(9)", status=9)
    done = in_a_view(work, "print(Path('data/1.txt').read_text(), os.path.exists('data/2.txt'))")
    assert done.stdout.split() == ["mine", "False", "WROTE", "data/1.txt"]


def test_a_view_that_an_earlier_release_left_is_continued(work):
    """It is the same tree of links, with no scratch folder beside it."""
    place = work / ".orchestrator/trials/sweep/0"
    original = Path("/")
    for name in (*work.parts[1:], ".orchestrator"):
        place.mkdir(parents=True)
        for entry in set(os.listdir(original)) - {name}:
            (place / entry).symlink_to(original / entry)
        place = place / name
        original = original / name
    (place.parent / "best.txt").write_text("mine")
    done = in_a_view(work, "os.system('cat best.txt > data/1.txt'); print(Path('data/1.txt').read_text())")
    assert done.stdout.split() == ["mine", "WROTE", "best.txt", "data/1.txt"]


def test_without_a_guard_a_big_folder_is_refused_until_its_data_is_moved_out(work):
    for number in range(300):
        (work / f"data/more-{number}.jpg").touch()
    done = in_a_view(work, "print('ran')", "copy", status=2)
    assert "ran" not in done.stdout
    assert "leave a symbolic link" in done.stderr
    (work / "data").rename(work.parent / "data")
    (work / "data").symlink_to("../data")
    assert in_a_view(work, "print(len(os.listdir('data')))", "copy").stdout.split() == ["332", "WROTE"]


def test_without_a_guard_a_script_that_names_the_working_folder_is_refused(work):
    done = in_a_view(work, f"os.system('rm {work}/scores.csv')", "copy", status=2)
    assert "Use relative paths" in done.stderr
