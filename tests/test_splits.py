import json
import shlex
import tomllib

import numpy as np
import pytest
from layout_support import IMAGES, create_mask, write_text
from support import QUICK_OPTIONS, QUICK_SETTINGS, open_dataset, read_files, read_pixels, save_image

import segcrf
from segcrf.datasets.splits import draw_splits, group_by_shared_keys
from segcrf.stages.setup import open_run, resolve_config
from segcrf.workflows.synthetic_scenes import generate_scene


def write_dataset(root, names):
    for name in names:
        image, labels = generate_scene(np.random.default_rng(list(name.encode())), (116, 120))
        save_image(root / f"images/{name}.png", image)
        save_image(root / f"masks/{name}.png", labels % 4)
    return root


def read_splits(run):
    return json.loads((run / "index.json").read_text())["splits"]


def test_one_or_two_images_suffice_for_training(cli, tmp_path):
    assert (
        cli.get_json("run", write_dataset(tmp_path / "data", "ab"), tmp_path / "run", *QUICK_OPTIONS)["global_accuracy"]
        > 0.5
    )
    assert cli.get_json("init", write_dataset(tmp_path / "one", "a"), tmp_path / "run2")["splits"] == {"a": "train"}


def test_class_of_one_image_stays_in_train_and_has_no_score(cli, tmp_path):
    data = write_dataset(tmp_path / "data", "abcdef")
    labels = read_pixels(data / "masks/c.png")
    labels[:30, :30] = 4
    save_image(data / "masks/c.png", labels)
    assert all(
        "c" in [item.name for item in open_dataset(data, test_share=fraction).get_split_items("train")]
        for fraction in (0.2, 0.9)
    )
    metrics = cli.get_json("run", data, tmp_path / "run", *QUICK_OPTIONS)
    assert "(absent from val, test)" in cli.stderr
    assert metrics["classes"][4]["recall"] is None
    assert 0 < metrics["mean_iou"] <= 1


def test_drawn_splits_depend_on_seed_and_persist_when_images_are_added(cli, tmp_path):
    data = write_dataset(tmp_path / "data", "abcdefghij")
    for run, seed in (("first", 0), ("again", 0), ("other", 1)):
        cli.run_successfully("init", data, tmp_path / run, "--set", f"seed={seed}")
    first = read_splits(tmp_path / "first")
    assert first == read_splits(tmp_path / "again") != read_splits(tmp_path / "other")
    assert sorted(first.values()) == ["test"] * 2 + ["train"] * 6 + ["val"] * 2
    cli.run_successfully("init", write_dataset(data, "klmno"), tmp_path / "first")
    assert first.items() < read_splits(tmp_path / "first").items()


def test_exact_copy_of_test_image_is_left_out(scenes):
    for kind in ("images", "masks"):
        save_image(scenes / f"train/{kind}/copy.png", read_pixels(scenes / f"test/{kind}/scene00.png"))
    dataset = open_dataset(scenes)
    assert len(dataset.get_split_items("train")) == 8
    assert "train/copy" in dataset.notes[0]


def test_groups_join_through_shared_keys():
    groups = group_by_shared_keys({"a": ["1"], "b": ["2"], "c": ["3"], "d": ["1", "2"], "e": ["2"]})
    assert sorted(map(sorted, groups)) == [["a", "b", "d", "e"], ["c"]]


def test_folds_keep_groups_together_and_final_model_trains_on_every_image(cli, tmp_path):
    data = write_dataset(tmp_path / "data", [f"patient{p}_{n}" for p in range(4) for n in range(2)])
    assert "Lower --folds" in cli.get_error_message(
        "init", data, tmp_path / "run", "--folds", 5, "--group", r"patient\d"
    )
    metrics = cli.get_json("run", data, tmp_path / "run", *QUICK_OPTIONS, "--folds", 2, "--group", r"patient\d")
    assert (metrics["split"], metrics["held_out"], metrics["images"], len(metrics["folds"])) == (
        "cross-validation",
        True,
        8,
        2,
    )
    assert metrics["global_accuracy"] > 0.7
    run = open_run(tmp_path / "run")
    assert len(run.final_plan.splits["train"]) == 8
    for fold in run.fold_plans:
        patients = [{item.name[:8] for item in items} for items in fold.splits.values()]
        assert sum(map(len, patients)) == len(set.union(*patients)) == 4


def test_python_api_trains_same_model_as_cli(shared_scenes, default_run, tmp_path):
    def list_files(split):
        return [sorted((shared_scenes / split / kind).iterdir(), reverse=True) for kind in ("images", "masks")]

    images, masks = list_files("train")
    staged = segcrf.load(default_run)
    model = segcrf.train(
        map(read_pixels, images), masks, classes=staged.classes, validation=list_files("val"), settings=QUICK_SETTINGS
    )
    model.save(tmp_path / "model.h5")
    image = shared_scenes / "test/images/scene00.png"
    np.testing.assert_array_equal(
        segcrf.load(tmp_path / "model.h5").predict(image).probabilities, staged.predict(image).probabilities
    )
    with pytest.raises(segcrf.SegcrfError, match="8 images and 7 masks"):
        segcrf.train(images, masks[1:])


def write_small_dataset(root, names):
    """Write a distinct image for each name, in images/ and masks/ below the name's directory."""
    for index, name in enumerate(names):
        directory, _, stem = name.rpartition("/")
        save_image(root / directory / f"images/{stem}.png", IMAGES["a"] ^ index)
        save_image(root / directory / f"masks/{stem}.png", create_mask("a"))
    return root


def get_members(splits, split):
    return sorted(name for name in splits if splits[name] == split)


def test_val_override_keeps_the_test_directory(tmp_path):
    write_small_dataset(tmp_path, ["train/a1", "train/a2", "train/a3", "test/b1", "test/b2"])
    splits = open_dataset(tmp_path, splits={"val": ["*1"]}).index.splits
    assert (get_members(splits, "val"), get_members(splits, "test")) == (["train/a1"], ["test/b1", "test/b2"])


def test_replaced_test_split_is_not_trained_on_unless_all_splits_are_redrawn(tmp_path):
    write_small_dataset(tmp_path, ["train/a", "train/b", "train/c", "test/d"])
    assert "test/d" not in open_dataset(tmp_path, splits={"test": ["*a"]}).index.splits
    assert [item.pair.split for item in open_dataset(tmp_path, splits={}).items] == [None] * 4


@pytest.mark.parametrize("source", ["list", "description", "earlier setting", "draw"])
def test_val_override_keeps_test_split_from_any_source(cli, tmp_path, source):
    data = write_small_dataset(tmp_path / "data", "abcdefghij")
    options = ['--set=data.splits.test=["a"]'] if source == "earlier setting" else []
    if source == "list":
        write_text(data / "splits/test_list.txt", "a")
    if source == "description":
        data = write_text(data / "data.toml", 'splits.test = ["a"]')
    before = cli.get_json("init", data, tmp_path / "run", *options)["splits"]
    assert source == "draw" or get_members(before, "test") == ["a"]
    val_name = get_members(before, "train")[0]
    after = cli.get_json("init", data, tmp_path / "run", f'--set=data.splits.val=["{val_name}"]')["splits"]
    assert (get_members(after, "val"), get_members(after, "test")) == ([val_name], get_members(before, "test"))


@pytest.mark.parametrize("text", ['\ufeff"a";\r\n;\r\nB.PNG,,', "images\\a.png masks\\a.png\n/old/images/b.png\t"])
def test_split_list_variants_name_the_same_images(tmp_path, text):
    write_text(write_small_dataset(tmp_path, "abcd") / "test.txt", text)
    assert get_members(open_dataset(tmp_path).index.splits, "test") == ["a", "b"]


def test_two_images_on_one_line_of_a_split_list_raise(tmp_path):
    write_text(write_small_dataset(tmp_path, "abcd") / "test.txt", "images/a.png images/b.png")
    with pytest.raises(segcrf.SegcrfError, match="Each line names one image"):
        open_dataset(tmp_path)


def test_another_seed_keeps_the_drawn_splits(cli, tmp_path):
    data = write_small_dataset(tmp_path / "data", "abcdefghij")
    expected = cli.get_json("init", data, tmp_path / "base")["splits"]
    assert (
        cli.get_json("init", data, tmp_path / "sweep", "--from", tmp_path / "base", "--set=seed=1")["splits"]
        == expected
    )
    assert cli.get_json("init", data, tmp_path / "base", "--set=seed=2")["splits"] == expected


@pytest.mark.parametrize(
    "templates", [["{}_jpg.rf.0a", "{}_jpg.rf.1b", "{}_jpg.rf.2c"], ["{}", "{}_aug1", "{}_rot90_flip"]]
)
def test_augmented_copies_share_a_drawn_split(tmp_path, templates):
    write_small_dataset(tmp_path, [template.format(stem) for stem in "abcdefghij" for template in templates])
    splits = {(name[0], split) for name, split in open_dataset(tmp_path).index.splits.items()}
    assert sorted(split for _, split in splits) == ["test"] * 2 + ["train"] * 6 + ["val"] * 2


def test_augmented_copy_of_test_image_is_left_out(tmp_path):
    kept_names = ["train/1", "train/1_aug0", "test/1", "test/2", "test/p_jpg.rf.0a"]
    write_small_dataset(tmp_path, [*kept_names, "train/2_aug0", "train/p_jpg.rf.1b"])
    assert sorted(open_dataset(tmp_path).index.splits) == sorted(kept_names)


@pytest.mark.parametrize("held_out", ["val", "test"])
def test_stated_splits_that_divide_a_group_raise(tmp_path, held_out):
    write_small_dataset(tmp_path, ["train/p1_a", f"{held_out}/p1_b", "train/p2_a", "train/p3_a"])
    with pytest.raises(segcrf.SegcrfError, match="in one group"):
        open_dataset(tmp_path, group=r"p\d")
    splits = open_dataset(tmp_path, group=r"p\d", splits={}).index.splits
    assert splits["train/p1_a"] == splits[f"{held_out}/p1_b"]


def test_group_with_conflicting_earlier_splits_is_drawn_whole():
    has_class = dict.fromkeys("abc", np.ones(2, bool))
    splits = draw_splits([["a", "b"], ["c"]], {"a": "train", "b": "test", "c": "train"}, {"test": 0.5}, has_class, 0)
    assert splits == {"a": "test", "b": "test", "c": "train"}


@pytest.mark.parametrize("kind", ["image", "mask"])
def test_file_modified_after_indexing_is_not_read(tmp_path, kind):
    (item, _) = open_dataset(write_small_dataset(tmp_path, "ab")).items
    save_image(tmp_path / f"{kind}s/{item.name}.png", create_mask("b"))
    with pytest.raises(segcrf.SegcrfError, match="was modified while"):
        getattr(item.pair, kind).read()


def test_preset_in_settings_loads_that_preset():
    assert resolve_config(None, None, ("--set", {"preset": "paper"})) == resolve_config(None, "paper")
    with pytest.raises(segcrf.SegcrfError, match="--preset is deep"):
        resolve_config(None, "deep", ("--set", {"preset": "paper"}))


@pytest.mark.parametrize("is_run", [False, True])
def test_foreign_index_json_is_not_overwritten(cli, tmp_path, is_run):
    data = write_small_dataset(tmp_path / "data", "ab")
    if is_run:
        cli.run_successfully("init", data, tmp_path / "run")
    else:
        write_text(tmp_path / "run/config.toml", "[superpixels]\nlevels = [{ method = 'kmeans' }]\n[network]")
    write_text(tmp_path / "run/index.json", {"pages": []})
    expected = read_files(tmp_path / "run")
    assert "index.json" in cli.get_error_message("init", data, tmp_path / "run")
    assert read_files(tmp_path / "run") == expected


def test_edits_of_run_files_are_not_lost(cli, tmp_path):
    data = write_small_dataset(tmp_path / "data", "ab")
    run = tmp_path / "run"
    cli.run_successfully("init", data, run)
    write_text(run / "config.toml", (run / "config.toml").read_text().replace("[fit]", "# my note\n[fit]"))
    edited_index = write_text(run / "index.json", json.loads((run / "index.json").read_text())).read_text()
    levels = '--set=superpixels.levels=[{method="kmeans",spacing=9}]'
    cli.run_successfully("init", data, run, "--preset=paper", levels, "--set=data.classes={c=0,b=1,a=2}")
    assert "# my note" in (run / "config.toml").read_text()
    settings = tomllib.loads((run / "config.toml").read_text())
    assert ("network" in settings, "pixel_boost" in settings, list(settings["data"]["classes"])) == (
        False,
        True,
        list("cba"),
    )
    assert settings["superpixels"] == {"levels": [{"method": "kmeans", "spacing": 9}]}
    assert [path.read_text() for path in run.glob("index.*.bak")] == [edited_index]


def test_data_with_foreign_config_toml_and_index_json_is_not_skipped(tmp_path):
    for name in ("config.toml", "index.json"):
        write_text(tmp_path / name, "")
    assert len(open_dataset(write_small_dataset(tmp_path, "ab")).items) == 2


def test_init_hint_quotes_the_run_path(cli, tmp_path):
    command = cli.get_error_message("status", tmp_path / "my $run").partition("with: ")[2]
    assert shlex.split(command) == ["segcrf", "init", "DATASET", str(tmp_path / "my $run")]
