"""Stanford Background: ``images/*.jpg`` and integer matrices in ``labels/*.regions.txt``."""

from segcrf.datasets.classes import ClassDeclaration
from segcrf.datasets.pairing import pair_files
from segcrf.datasets.sources import DirectoryListing, DiscoveredDataset
from segcrf.io.decoding import IMAGE_SUFFIXES
from segcrf.io.masks import MaskValue

_CLASS_NAMES = ("sky", "tree", "road", "grass", "water", "building", "mountain", "foreground")


def discover_stanford(listing: DirectoryListing) -> DiscoveredDataset | None:
    masks = listing.list_in_directory("labels", [".regions.txt"])
    if not masks:
        return None
    pairs, unpaired = pair_files(listing.list_in_directory("images", IMAGE_SUFFIXES), masks)
    classes = {name: [MaskValue(value)] for value, name in enumerate(_CLASS_NAMES)}
    declared = ClassDeclaration(classes, "Stanford Background's README", [MaskValue(-1)])
    return DiscoveredDataset("Stanford Background", pairs, declared, unpaired=unpaired)
