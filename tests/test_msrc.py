"""The Makefile's MSRC-21 targets, against a local HTTP server, and the real data set."""

import functools
import http.server
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support import MINIMAL_PAPER_OPTIONS, STAGES, open_dataset, read_pixels, save_image

from segcrf.datasets.layouts.msrc import CLASS_COLORS
from segcrf.io.colors import unpack_rgb

CHECKOUT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def published_files(shared_scenes, tmp_path_factory):
    """A directory with the generated scenes as MSRC-21 is published: a zip archive, and a list for each split."""
    directory = tmp_path_factory.mktemp("published")
    archive_root = tmp_path_factory.mktemp("archive") / "MSRC_ObjCategImageDatabase_v2"
    palette = np.array(list(CLASS_COLORS.values()))
    for split in ("train", "val", "test"):
        names = []
        for image_path in sorted((shared_scenes / split / "images").iterdir()):
            name = f"{split}_{image_path.stem}_s"
            colors = palette[read_pixels(shared_scenes / split / "masks" / image_path.name)]
            save_image(archive_root / f"Images/{name}.bmp", read_pixels(image_path))
            save_image(archive_root / f"GroundTruth/{name}_GT.bmp", unpack_rgb(colors).astype(np.uint8))
            names.append(name)
        (directory / f"msrc{split.title()}List.txt").write_text("\n".join(names))
    shutil.make_archive(directory / "msrc", "zip", archive_root.parent)
    return directory


@pytest.fixture
def download_variable(published_files, tmp_path, monkeypatch):
    """The make variable that downloads from a local server, which serves the working directory's `site`."""
    monkeypatch.chdir(tmp_path)
    Path("scripts").symlink_to(CHECKOUT / "scripts")
    site_directory = shutil.copytree(published_files, tmp_path / "site")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site_directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        yield f"DOWNLOAD=--archive-url {url}msrc.zip --lists-url {url}"
        server.shutdown()


def run_make(*arguments):
    """Run the Makefile in the working directory, with this interpreter's environment in place of `.venv`."""
    command = ["make", "-f", CHECKOUT / "Makefile", f"BIN={Path(sys.executable).parent}", "-o", ".venv/.installed"]
    return subprocess.run([*command, "--no-print-directory", *arguments], capture_output=True, text=True)


def list_make_commands(*arguments):
    """Return the commands that make would run, each as a list of words."""
    process = run_make("--dry-run", *arguments)
    assert process.returncode == 0, process.stderr
    return [shlex.split(line) for line in process.stdout.splitlines()]


def test_make_msrc_downloads_and_runs_every_stage(cli, download_variable):
    variables = download_variable, f"INIT={shlex.join(MINIMAL_PAPER_OPTIONS)}"
    process = run_make("init", *variables)
    assert process.returncode == 0, process.stderr
    assert "8 train, 2 val, 3 test" in process.stdout

    # The other commands run in this process, which saves an interpreter's startup for each.
    download_command, *commands = list_make_commands("msrc", *variables)
    assert "scripts/download_msrc.py" in download_command
    assert [command[1] for command in commands] == ["init", *STAGES, "report"]
    for _, *arguments in commands:
        cli.run_successfully(*arguments)
    assert Path("runs/msrc/report.html").exists()

    Path("data/msrc21").rename("my copy")
    stderr = ""
    for program, *arguments in list_make_commands("codebook", "MSRC=my copy"):
        assert Path(program).name == "segcrf"  # a given copy is not downloaded
        cli.run_successfully(*arguments)
        stderr += cli.stderr
    assert stderr.count("up to date") == 2


@pytest.mark.parametrize(
    ("file_name", "expected_message"), [("msrcValList.txt", "404"), ("msrc.zip", "not the MSRC-21 archive")]
)
def test_failed_download_leaves_no_files(download_variable, file_name, expected_message):
    path = Path("site", file_name)
    if file_name == "msrc.zip":
        path.write_bytes(path.read_bytes()[:9000])
    else:
        path.unlink()
    assert expected_message in run_make("init", download_variable).stderr
    assert not list(Path("data").iterdir())


def test_real_msrc_is_read_with_its_standard_split(real_data):
    dataset = open_dataset(real_data / "msrc21")
    assert len(dataset.legend.names) == 21
    # One training image and one validation image are dropped, as duplicates of images in a later split.
    assert [len(dataset.get_split_items(split)) for split in ("train", "val", "test")] == [275, 58, 256]
