"""A user's own ONNX file as the backbone. These tests need the `deep` extra."""

import json

import numpy as np
import pytest

import segcrf
from segcrf.config import BackboneConfig
from segcrf.features.backbone import embed_image, load_backbone, resolve_backbone

onnx = pytest.importorskip("onnx")
pytest.importorskip("huggingface_hub")

PREPROCESSING = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
FEATURE_MAP = "features = Identity(pooled)"
TOKENS = """
    shape = Constant<value_ints = [1, 3, -1]>()
    flattened = Reshape(pooled, shape)
    patches = Transpose<perm = [0, 2, 1]>(flattened)
    pads = Constant<value_ints = [0, 2, 0, 0, 5, 0]>()
    features = Pad(patches, pads)
"""
COLUMN_MAJOR_TOKENS = "swapped = Transpose<perm = [0, 1, 3, 2]>(pooled)" + TOKENS.replace("pooled", "swapped")
CHANNELS_LAST = "features = Transpose<perm = [0, 2, 3, 1]>(pooled)"


def save_graph(path, body, metadata, input_shape="1, 3, height, width"):
    """Save a graph that averages each 16×16 patch, and then applies `body`."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21]>
        backbone (float[{input_shape}] image) => (float[] features) {{
            pooled = AveragePool<kernel_shape = [16, 16], strides = [16, 16]>(image)
            {body}
        }}
    """)
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path)
    return BackboneConfig(name=str(path), scale=1.0)


def assert_features_follow_patches(settings, channel_order=(0, 1, 2)):
    """Check that each patch's largest feature is that of its brightest channel."""
    channels = np.random.default_rng(0).integers(3, size=(6, 14))
    image = 255 * np.eye(3, dtype=np.float32)[channels].repeat(16, axis=0).repeat(16, axis=1)
    values = embed_image(resolve_backbone(settings), image.shape, image.__getitem__)
    np.testing.assert_array_equal(np.take(channel_order, values.argmax(axis=2)), channels)


@pytest.mark.parametrize("body", [FEATURE_MAP, TOKENS], ids=["feature_map", "tokens"])
@pytest.mark.parametrize("input_shape", ["batch, 3, height, width", "1, 3, 128, 128"])
def test_features_are_aligned_with_the_image(tmp_path, body, input_shape):
    metadata = PREPROCESSING | {"patch_size": 16}
    assert_features_follow_patches(save_graph(tmp_path / "model.onnx", body, metadata, input_shape))


@pytest.mark.parametrize("relative_path", ["model.onnx", "onnx/model.onnx"])
def test_settings_are_read_from_json_files(tmp_path, relative_path):
    (tmp_path / "config.json").write_text('{"patch_size": 16}')
    (tmp_path / "preprocessor_config.json").write_text('{"do_normalize": false, "do_flip_channel_order": true}')
    assert_features_follow_patches(save_graph(tmp_path / relative_path, TOKENS, {}), channel_order=(2, 1, 0))


@pytest.mark.parametrize(
    ("body", "metadata", "expected_message"),
    [
        (FEATURE_MAP, {}, "preprocessing is unknown"),
        (FEATURE_MAP, PREPROCESSING | {"image_std": [1, 1]}, "three numbers"),
        (FEATURE_MAP, PREPROCESSING | {"image_std": 0}, "positive"),
        (TOKENS, PREPROCESSING, "state patch_size"),
        (TOKENS, PREPROCESSING | {"patch_size": 8}, "patch tokens cannot be identified"),
        (TOKENS, PREPROCESSING | {"patch_size": 32}, "patch tokens cannot be identified"),
        (COLUMN_MAJOR_TOKENS, PREPROCESSING | {"patch_size": 16}, "row-major order"),
        (CHANNELS_LAST, PREPROCESSING, "no output is a feature map"),
        ("features = GlobalAveragePool(pooled)", PREPROCESSING, "no output is a feature map"),
    ],
    ids=lambda value: value if isinstance(value, str) and "=" not in value else "",
)
def test_unusable_graph_is_refused_by_name(tmp_path, body, metadata, expected_message):
    with pytest.raises(segcrf.SegcrfError, match=f"Cannot load the backbone .*model.onnx: .*{expected_message}"):
        resolve_backbone(save_graph(tmp_path / "model.onnx", body, metadata))


def test_missing_damaged_and_non_image_graphs_are_refused(tmp_path):
    path = tmp_path / "model.onnx"
    with pytest.raises(segcrf.SegcrfError, match="no such file"):
        resolve_backbone(BackboneConfig(name=str(path)))
    path.write_text("not a graph")
    with pytest.raises(segcrf.SegcrfError, match="ONNX Runtime cannot load it"):
        resolve_backbone(BackboneConfig(name=str(path)))
    with pytest.raises(segcrf.SegcrfError, match="must have one input"):
        resolve_backbone(save_graph(path, FEATURE_MAP, PREPROCESSING, input_shape="1, 64, 64, 3"))


def test_changed_graph_is_refused(tmp_path):
    settings = resolve_backbone(save_graph(tmp_path / "model.onnx", FEATURE_MAP, PREPROCESSING))
    save_graph(tmp_path / "model.onnx", "features = Neg(pooled)", PREPROCESSING)
    with pytest.raises(segcrf.SegcrfError, match="but the model needs"):
        load_backbone(settings)
