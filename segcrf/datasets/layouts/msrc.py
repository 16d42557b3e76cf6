"""MSRC-21: ``Images/*_s.bmp`` and ``GroundTruth/*_s_GT.bmp``, with lists of the standard split."""

from segcrf.config import Split
from segcrf.datasets.classes import ClassDeclaration
from segcrf.datasets.pairing import pair_files
from segcrf.datasets.sources import DirectoryListing, DiscoveredDataset
from segcrf.io.masks import MaskValue

CLASS_COLORS = {
    "building": 0x800000,
    "grass": 0x008000,
    "tree": 0x808000,
    "cow": 0x000080,
    "sheep": 0x008080,
    "sky": 0x808080,
    "aeroplane": 0xC00000,
    "water": 0x408000,
    "face": 0xC08000,
    "car": 0x400080,
    "bicycle": 0xC00080,
    "flower": 0x408080,
    "sign": 0xC08080,
    "bird": 0x004000,
    "book": 0x804000,
    "chair": 0x00C000,
    "road": 0x804080,
    "cat": 0x00C080,
    "dog": 0x80C080,
    "body": 0x404000,
    "boat": 0xC04000,
}
_UNLABELED_COLORS = {"void": 0x000000, "horse": 0x800080, "mountain": 0x400000}
_LIST_NAMES: dict[Split, str] = {"train": "train.txt", "val": "validation.txt", "test": "test.txt"}


def discover_msrc(listing: DirectoryListing) -> DiscoveredDataset | None:
    masks = listing.list_in_directory("groundtruth", ["_s_gt.bmp"])
    if not masks:
        return None
    pairs, unpaired = pair_files(listing.list_in_directory("images", [".bmp"]), masks)
    declared = ClassDeclaration(
        {name: [MaskValue(color=color)] for name, color in CLASS_COLORS.items()},
        "MSRC-21's legend",
        [MaskValue(color=color) for color in _UNLABELED_COLORS.values()],
    )
    split_lists = {split: paths[:1] for split, name in _LIST_NAMES.items() if (paths := listing.list_by_name(name))}
    return DiscoveredDataset("MSRC-21", pairs, declared, split_lists, unpaired)
