"""Feed mutated descriptions, class files, annotations and models to their readers. Linux only.

Each case must be read, or refused with a message, within a time and memory limit. Anything else is a finding. Set
NUMBA_BOUNDSCHECK=1 to make a kernel's out-of-bounds access a finding too.
"""

import argparse
import base64
import contextlib
import io
import json
import multiprocessing
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import tomllib
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import tomli_w
from faults import SETTINGS, SHARED
from PIL import Image
from pycocotools import mask as coco_mask

import segcrf
from segcrf.config import DataConfig
from segcrf.datasets.building import build_dataset
from segcrf.datasets.dataset import Index
from segcrf.datasets.discovery import discover_dataset, resolve_data_config
from segcrf.datasets.summary import format_dataset_summary
from segcrf.runtime.config_overrides import parse_overrides
from segcrf.workflows.synthetic_scenes import generate_scene

TIMEOUT_SECONDS = 20
MEMORY_LIMIT_BYTES = 8 * 2**30
NUMBERS = [0, -1, 1, 2, 255, 256, 65536, 2**31, 2**63, -(2**63), 10**30, 0.5, 1e-30, 1e30, float("nan"), float("inf")]
STRINGS = ["", " ", ".", "..", "/", "*", "**", "***", "[", "{a}", "~nobody-here", "\0", "é", "#", "(", "a/../b"]
STRINGS.append("a" * 5000)
TOKENS = [b"\0", b"\xff", b'"', b",", b":", b"\n", b"\r", b"-1", b"1e999", b"nan", "²".encode()]
TOKENS += [b"9" * 5000, b"[" * 2000]
CODEC_BY_SUFFIX = {".json": (json.loads, json.dumps), ".toml": (tomllib.loads, tomli_w.dumps)}

type Files = dict[str, str | np.ndarray]
"""The text or the uint8 pixels of each file, by its relative path."""


def mutate_bytes(content: bytes, rng: random.Random) -> bytes:
    start = rng.randrange(len(content) + 1)
    end = start + rng.choice([0, 1, 1, 4, 30])
    replacement = rng.choice([b"", rng.randbytes(1), rng.choice(TOKENS), content[start:end] * 3])
    return content[:start] + replacement + content[end:]


def mutate_value(value: Any, rng: random.Random) -> Any:
    """Return a JSON or TOML `value` with one element replaced, deleted or repeated."""
    if isinstance(value, dict | list) and value and rng.random() < 0.92:
        value = value.copy()
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.06:
            del value[key]
        elif isinstance(value, list) and rng.random() < 0.06:
            value.append(value[key])
        else:
            value[key] = mutate_value(value[key], rng)
        return value
    if isinstance(value, str) and rng.random() < 0.8:
        return rng.choice([rng.choice(STRINGS), mutate_bytes(value.encode(), rng).decode(errors="ignore")])
    return rng.choice(NUMBERS if isinstance(value, int | float) and rng.random() < 0.9 else [[], {}, True, "x", 3])


def mutate_text_file(path: Path, rng: random.Random) -> None:
    if path.suffix in CODEC_BY_SUFFIX and rng.random() < 0.8:
        parse, serialize = CODEC_BY_SUFFIX[path.suffix]
        with contextlib.suppress(ValueError, AttributeError, RecursionError):  # an earlier mutation broke the format
            path.write_text(serialize(mutate_value(parse(path.read_text()), rng)))
    elif rng.random() < 0.5 and (numbers := list(re.finditer(rb"[0-9.]+", path.read_bytes()))):
        match = rng.choice(numbers)
        path.write_bytes(
            match.string[: match.start()] + str(rng.choice(NUMBERS)).encode() + match.string[match.end() :]
        )
    else:
        path.write_bytes(mutate_bytes(path.read_bytes(), rng))


def mutate_array(array: np.ndarray, rng: random.Random) -> np.ndarray:
    """Return any `array` with another element, dtype or shape."""
    axis = rng.randrange(array.ndim)
    modified = array.copy()
    with np.errstate(all="ignore"):
        modified.flat[rng.randrange(array.size)] = np.array(float(rng.choice(NUMBERS))).astype(array.dtype)
        converted = modified.astype(rng.choice(["f2", "f8", ">f4", "i1", ">i2", "u8", "?", "S4", "c8"]))
    reshaped = np.delete(array, 0, axis), array.repeat(2, axis), array.take([], axis), array[0], array[None], array.T
    return rng.choice([modified, modified, modified, converted, *reshaped])


def mutate_model_file(path: Path, rng: random.Random) -> None:
    """Change one member or attribute through HDF5, which keeps the checksums valid."""
    with h5py.File(path, "r+") as file, contextlib.suppress(TypeError, ValueError, IndexError, MemoryError):
        if rng.random() < 0.5:
            attributes = file[rng.choice(["/", "/", "/", "weights"])].attrs
            key = rng.choice(
                [key for key in attributes if key not in ("kind", "fingerprint", "format_version", "terms")]
            )
            if isinstance(attributes[key], bytes):
                attributes[key] = json.dumps(mutate_value(json.loads(attributes[key]), rng))
            else:
                attributes[key] = mutate_value(attributes[key], rng)
            return
        names: list[str] = []
        file.visit(names.append)
        name = rng.choice(names)
        member = file.pop(name)
        if isinstance(member, h5py.Dataset) and rng.random() < 0.9:
            file[name] = mutate_array(member[...], rng)
        elif rng.random() < 0.3:
            file.create_dataset(name, (10**6, 10**6), "f4", chunks=(1, 1))
        else:
            file[name] = rng.choice([file["/"], h5py.SoftLink(f"/{name}"), np.dtype("f4"), h5py.Empty("f4"), 1])


def create_datasets() -> dict[str, Files]:
    """Return small valid data sets of three 24×20 images. The first file of each is the one to mutate."""
    images = {
        f"images/{n}.png": np.random.default_rng(n).integers(256, size=(20, 24, 3), dtype=np.uint8) for n in range(3)
    }
    mask = np.pad(np.ones((10, 12), np.uint8), ((5, 5), (6, 6)))
    index_masks = images | {f"masks/{n}.png": mask for n in range(3)}
    color_masks = images | {f"masks/{n}.png": mask[..., None] * np.uint8([200, 0, 0]) for n in range(3)}
    frames = {f"JPEGImages/480p/clip{n}/0.png": image for n, image in enumerate(images.values())}
    frames |= {f"Annotations/480p/clip{n}/0.png": mask for n in range(3)}
    yolo_labels = {f"labels/{n}.txt": "0 0.2 0.2 0.8 0.2 0.8 0.8\n1 0 0 0.5 0 0 0.5\n" for n in range(3)}
    yolo_config = "path: ../set\ntrain: images\nval: [val.txt]\nnc: 2\nnames:\n  0: a\n  1: b\n"
    description = {"root": ".", "images": "images/*.png", "masks": "masks/*.png", "group": r"\d", "unlabelled": [7]}
    description |= {"classes": {"a": [0, "#000000"], "b": "200,0,0"}, "splits": {"test": ["0"], "val": "list.txt"}}
    supervisely_classes = [{"title": "a", "color": "#000000"}, {"title": "b", "color": "#C80000"}]
    matrix = "\n".join(" ".join(map(str, row)) for row in mask)
    return {
        "description": {"set.toml": tomli_w.dumps(description), "list.txt": "1", **color_masks},
        "split list": {"test.txt": "images/0.png masks/0.png\n# a note\n", **index_masks},
        "classes.txt": {"classes.txt": "0 a\n1 b\n", **index_masks},
        "labelmap.txt": {"labelmap.txt": "a:0,0,0::\nb:200,0,0::\n", **color_masks},
        "_classes.csv": {"_classes.csv": "Pixel Value, Class\n0, a\n1, b\n", **index_masks},
        "class_dict.csv": {"class_dict.csv": "name,r,g,b\na,0,0,0\nb,200,0,0\n", **color_masks},
        "classes.json": {"classes.json": json.dumps({"classes": supervisely_classes}), **color_masks},
        "Stanford": {f"labels/{n}.regions.txt": matrix for n in range(3)} | images,
        "DAVIS list": {"ImageSets/2017/val.txt": "clip0\n", **frames},
        "YOLO labels": {**yolo_labels, "data.yaml": yolo_config, "val.txt": "./images/1.png", **images},
        "YOLO data.yaml": {"data.yaml": yolo_config, **yolo_labels, "val.txt": "./images/1.png", **images},
        "LabelMe": {f"images/{n}.json": format_labelme(mask) for n in (9, 0, 1)} | images,
        "COCO": {"instances.json": format_coco(mask), **images},
        "CVAT": {"annotations.xml": format_cvat(), **images},
        "Label Studio": {"project.json": format_label_studio(mask), **images},
    }


def encode_png(pixels: np.ndarray) -> str:
    """Return uint8 `pixels` (H, W) or (H, W, 4) as a PNG in base64."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def format_labelme(mask: np.ndarray) -> str:
    """Return a document with every shape type. `mask` is uint8 (20, 24), of 0 and 1."""
    png = encode_png(255 * mask)
    corners = [[6, 5], [18, 15]]
    shape_types = "rectangle", "circle", "line", "linestrip", "point", "mask"
    shapes = [{"label": "a", "points": corners, "shape_type": shape_type, "mask": png} for shape_type in shape_types]
    shapes.append({"label": "b", "points": [*corners, [6, 15]], "shape_type": "polygon"})
    return json.dumps({"shapes": shapes, "imagePath": "9.png", "imageData": png, "imageHeight": 20, "imageWidth": 24})


def format_coco(mask: np.ndarray) -> str:
    """Return a document with every form of segmentation. `mask` is uint8 (20, 24), of 0 and 1."""
    compressed = coco_mask.encode(np.asfortranarray(mask))["counts"].decode()
    segmentations = [[[6, 5, 18, 5, 18, 15]], *({"size": [20, 24], "counts": c} for c in (compressed, [100, 80, 300]))]
    annotations = [{"image_id": n, "category_id": 1, "segmentation": s} for n, s in enumerate(segmentations)]
    annotations.append({"image_id": 0, "category_id": 1, "iscrowd": 1, "bbox": [0, 0, 4, 4]})
    images = [{"id": n, "file_name": f"{n}.png", "height": 20, "width": 24} for n in range(3)]
    return json.dumps({"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "a"}]})


def format_cvat() -> str:
    shapes = [
        '<polygon label="a" points="6,5;18,5;18,15" z_order="1"/>',
        '<mask label="a" rle="4, 20, 6" left="2" top="3" width="6" height="5"/>',
        '<ellipse label="a" cx="9" cy="9" rx="6" ry="3" rotation="30"/>'
        '<box label="b" xtl="1" ytl="1" xbr="5" ybr="5"/>',
    ]
    images = "".join(f'<image name="{n}.png" width="24" height="20">{shape}</image>' for n, shape in enumerate(shapes))
    return f"<annotations><meta><labels><label><name>a</name></label></labels></meta>{images}</annotations>"


def format_label_studio(mask: np.ndarray) -> str:
    """Return a document with every kind of region. `mask` is uint8 (20, 24), of 0 and 1."""
    header = f"{4 * mask.size:032b}{7:05b}{0xFFFF:016b}"
    runs = "".join(f"100{2 * mask.size - 1:016b}{alpha:08b}" for alpha in (0, 255))
    values = [
        {"points": [[10, 10], [90, 10], [90, 90]], "polygonlabels": ["a"]},
        {"rle": list(int((header + runs).ljust(112, "0"), 2).to_bytes(14)), "brushlabels": ["a"]},
        {"imageDataURL": encode_png(np.dstack([255 * mask] * 4)), "bitmasklabels": ["a"]},
        {"x": 40, "y": 40, "radiusX": 20, "radiusY": 10, "rotation": 30, "ellipselabels": ["b"]},
        {"x": 10, "y": 10, "width": 20, "height": 20, "rectanglelabels": ["b"]},
    ]
    results = [{"id": f"r{n}", "original_height": 20, "original_width": 24, "value": v} for n, v in enumerate(values)]
    tasks = [
        {"data": {"image": f"/data/upload/1/0a1b2c3d-{n}.png"}, "annotations": [{"result": results[n::3]}]}
        for n in range(3)
    ]
    return json.dumps(tasks)


def read_dataset(dataset_path: Path) -> None:
    data = resolve_data_config(DataConfig(path=str(dataset_path)))
    if not Path(data.root or "").resolve().is_relative_to(dataset_path.parent.resolve()):
        raise segcrf.SegcrfError("A mutated root, such as /, must not make the fuzzer search other directories.")
    format_dataset_summary(build_dataset(discover_dataset(data), data, 0, Index(), 1))


def read_model(path: Path) -> None:
    result = segcrf.load(path).predict(generate_scene(np.random.default_rng(0), (40, 52))[0])
    assert np.isfinite(result.probabilities).all()


@dataclass(frozen=True)
class Target:
    """A reader and the file at `path` that it reads, whose unmutated content is `valid_content`."""

    name: str
    path: Path
    valid_content: bytes
    mutate: Callable[[Path, random.Random], None]
    read: Callable[[], None]

    def write_case(self, seed: int) -> None:
        rng = random.Random(seed)
        self.path.write_bytes(self.valid_content)
        for _ in range(rng.choice([1, 1, 2, 3])):
            self.mutate(self.path, rng)

    def run_case(self, seed: int) -> str:
        """Return "read", "refused", or a description of the finding."""
        self.write_case(seed)
        try:
            self.read()
        except segcrf.SegcrfError, OSError:
            return "refused"
        except Exception as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "segcrf" in frame.filename]
            return f"{type(error).__name__} in {frames[-1].name if frames else 'the result'}: {str(error)[:60]!r}"
        return "read"


def create_targets(directory: Path, name_pattern: str) -> Iterator[Target]:
    for name, files in create_datasets().items():
        if not re.search(name_pattern, name):
            continue
        root = directory / name
        for relative_path, content in files.items():
            path = root / relative_path
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                path.write_text(content)
            else:
                Image.fromarray(content).save(path)
        path = root / next(iter(files))
        read = partial(read_dataset, path if path.suffix == ".toml" else root)
        yield Target(name, path, path.read_bytes(), mutate_text_file, read)

    images, masks = zip(*(generate_scene(np.random.default_rng(seed), (117, 138)) for seed in range(3)), strict=True)
    for preset, assignments in SETTINGS.items():
        if re.search(name_pattern, name := f"{preset} model"):
            path = directory / name
            with contextlib.redirect_stderr(io.StringIO()):
                segcrf.train(images, masks, preset, settings=parse_overrides([*SHARED, *assignments]), jobs=1).save(
                    path
                )
            yield Target(name, path, path.read_bytes(), mutate_model_file, partial(read_model, path))


def send_outcomes(target: Target, seeds: Sequence[int], connection: Connection) -> None:
    """Run the cases in this child process. The valid file goes first, so that loading kernels is not timed."""
    target.path.write_bytes(target.valid_content)
    target.read()
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    for seed in seeds:
        signal.alarm(TIMEOUT_SECONDS)
        connection.send(target.run_case(seed))


def collect_outcomes(target: Target, seeds: range) -> list[str]:
    """Return each case's outcome. If a case kills the child process, a new one continues with the next case."""
    context = multiprocessing.get_context("forkserver")  # this process has threads, so it must not fork
    outcomes: list[str] = []
    while len(outcomes) < len(seeds):
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=send_outcomes, args=(target, seeds[len(outcomes) :], sender))
        process.start()
        sender.close()
        with receiver, contextlib.suppress(EOFError):
            while True:
                outcomes.append(receiver.recv())
        process.join()
        if len(outcomes) < len(seeds):
            outcomes.append(f"ended with status {process.exitcode}")
    return outcomes


def fuzz_target(target: Target, seeds: range, keep_directory: Path | None) -> int:
    """Print each distinct finding once, and return their number."""
    target.read()  # an unreadable valid file is a fault of this script
    outcomes = collect_outcomes(target, seeds)
    seed_by_finding = {
        outcome: seed for seed, outcome in zip(seeds, outcomes, strict=True) if outcome not in ("read", "refused")
    }
    for finding, seed in seed_by_finding.items():
        print(f"{target.name}, --seed {seed}: {finding}")
        if keep_directory is not None:
            target.write_case(seed)
            shutil.copy(target.path, keep_directory / f"{seed}-{target.path.name}")
    print(
        f"{target.name}: {outcomes.count('read')} read and {outcomes.count('refused')} refused of {len(seeds)}",
        flush=True,
    )
    return len(seed_by_finding)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=2000, help="the number of cases for each reader")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first case")
    parser.add_argument("--only", default="", help="a regular expression for the readers' names")
    parser.add_argument("--keep", type=Path, help="a directory for the files that caused findings")
    options = parser.parse_args()
    multiprocessing.set_forkserver_preload(["__main__"])
    seeds = range(options.seed, options.seed + options.cases)
    with tempfile.TemporaryDirectory() as directory:
        targets = create_targets(Path(directory), options.only)
        finding_count = sum(fuzz_target(target, seeds, options.keep) for target in targets)
    sys.exit(1 if finding_count else 0)


if __name__ == "__main__":
    main()
