"""Download MSRC-21 and its standard split into a directory that segcrf reads without conversion.

The images belong to Microsoft Research Cambridge and are for non-commercial use. The license is in the download.
"""

import argparse
import http.client
import shutil
import sys
import tempfile
import urllib.request
import zipfile
from pathlib import Path

from tqdm import tqdm

ARCHIVE_URL = "http://download.microsoft.com/download/3/3/9/339D8A24-47D7-412F-A1E8-1A415BC48A15/msrc_objcategimagedatabase_v2.zip"
ARCHIVE_ROOT = "MSRC_ObjCategImageDatabase_v2"
SPLIT_LISTS_URL = (
    "https://raw.githubusercontent.com/sgould/drwn/8dd0def109827a957067b633877b520a91593d2b/projects/multiSeg/"
)

SPLIT_LISTS = {"msrcTrainList.txt": "Train.txt", "msrcValList.txt": "Validation.txt", "msrcTestList.txt": "Test.txt"}
"""Each split list's published name, and the name under which segcrf looks for it."""


def download_file(url: str, path: Path) -> None:
    try:
        with urllib.request.urlopen(url, timeout=60) as response, path.open("wb") as file:
            expected_size = int(response.headers.get("Content-Length", 0)) or None
            with tqdm.wrapattr(response, "read", expected_size, desc=url.rpartition("/")[2], delay=1) as reader:
                shutil.copyfileobj(reader, file)
        if expected_size is not None and path.stat().st_size != expected_size:
            raise OSError(f"received {path.stat().st_size} of {expected_size} bytes")
    except (OSError, http.client.HTTPException) as error:
        sys.exit(f"Cannot download {url}: {error}. Try again, or pass a copy that you have: make msrc MSRC=path")


def download_dataset(output_directory: Path, archive_url: str, split_lists_url: str) -> None:
    """Assemble the data set in a temporary directory, so that `output_directory` is either complete or absent."""
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".msrc-", dir=output_directory.parent) as directory_name:
        temporary_directory = Path(directory_name)
        for published_name, local_name in SPLIT_LISTS.items():
            download_file(split_lists_url + published_name, temporary_directory / local_name)
        archive_path = temporary_directory / "msrc.zip"
        download_file(archive_url, archive_path)
        try:
            shutil.unpack_archive(archive_path, temporary_directory)
            dataset_directory = (temporary_directory / ARCHIVE_ROOT).resolve(strict=True)
        except (OSError, zipfile.BadZipFile) as error:
            sys.exit(f"{archive_url} is not the MSRC-21 archive: {error}")
        for local_name in SPLIT_LISTS.values():
            (temporary_directory / local_name).rename(dataset_directory / local_name)
        dataset_directory.rename(output_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, help="if it exists, nothing is downloaded")
    parser.add_argument("--archive-url", default=ARCHIVE_URL, help="the ZIP file with the images and masks")
    parser.add_argument("--lists-url", default=SPLIT_LISTS_URL, help="the URL prefix of the three split lists")
    options = parser.parse_args()
    if not options.output_directory.exists():
        download_dataset(options.output_directory, options.archive_url, options.lists_url)


if __name__ == "__main__":
    main()
