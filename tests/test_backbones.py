"""The backbones' graphs, against transformers' own output. These tests need the `torch` extra."""

import json
import sys

import numpy as np
import pytest
from support import generate_noisy_scene

import segcrf
from segcrf.config import BackboneConfig
from segcrf.features.backbone import embed_image, load_backbone, resolve_backbone
from segcrf.kernels import disk_cache

safetensors_torch = pytest.importorskip("safetensors.torch")
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
TRANSFORMER_SIZES = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2}
VIT_SIZES = TRANSFORMER_SIZES | {"intermediate_size": 8}
DINOV2_SIZES = TRANSFORMER_SIZES | {"image_size": 98, "patch_size": 14}


@pytest.fixture(autouse=True)
def isolated_exports(monkeypatch):
    """Keep the exported graphs of random models out of the user's cache."""
    read_cached = disk_cache.read_cached
    write_cached = disk_cache.write_cached
    graphs = {}
    monkeypatch.setattr(disk_cache, "read_cached", lambda name: graphs.get(name) or read_cached(name))
    monkeypatch.setattr(
        disk_cache,
        "write_cached",
        lambda name, content: (
            graphs.update({name: content}) if name.endswith(".graph") else write_cached(name, content)
        ),
    )


def save_model(directory, architecture, config_options, processor=None):
    """Save a model whose weights are all random, including biases and scales, and return it."""
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(getattr(transformers, f"{architecture}Config")(**config_options)).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    if processor is not None:
        getattr(transformers, f"{processor}ImageProcessorPil")().save_pretrained(directory)
    return model


def load_named_backbone(name, **settings):
    return load_backbone(resolve_backbone(BackboneConfig(name=str(name), **settings)))


def draw_pixels(grid_shape, patch_size):
    return np.random.default_rng(0).uniform(0, 255, (*np.multiply(grid_shape, patch_size), 3)).astype(np.float32)


def normalize_for_imagenet(pixels):
    return (pixels / 255 - IMAGENET["image_mean"]) / IMAGENET["image_std"]


def compute_expected_features(model, normalized, grid_shape, patch_offset, **options):
    """Return transformers' features (*grid_shape, D) of the preprocessed image `normalized` (H, W, 3)."""
    with torch.no_grad():
        outputs = model(torch.tensor(normalized).float().permute(2, 0, 1)[None], output_hidden_states=True, **options)
    states = [*outputs.hidden_states[:-1], outputs.last_hidden_state]
    layers = []
    for fraction in (1, 2 / 3, 1 / 3):
        state = states[round(fraction * (len(states) - 1))]
        if state.ndim == 4:
            state = torch.nn.functional.interpolate(state, grid_shape, mode="bilinear").flatten(2).mT
        patches = state[0, patch_offset:][: np.prod(grid_shape)]
        layers.append(torch.nn.functional.layer_norm(patches, patches.shape[1:]))
    return torch.cat(layers, dim=1).reshape(*grid_shape, -1).numpy()


@pytest.mark.parametrize("grid_shape", [(1, 1), (3, 8), (37, 37)])
def test_dinov2_small_matches_transformers_at_any_size(grid_shape):
    name = BackboneConfig().name
    pixels = draw_pixels(grid_shape, 14)
    actual = load_named_backbone(name, precision="float32").compute_features(pixels, grid_shape)
    model = transformers.AutoModel.from_pretrained(name)
    expected = compute_expected_features(model, normalize_for_imagenet(pixels), grid_shape, patch_offset=1)
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize(
    ("architecture", "config_options", "patch_offset"),
    [
        ("Dinov2WithRegisters", {"num_register_tokens": 3}, 4),
        ("Dinov2", {"use_swiglu_ffn": True}, 1),
        ("Dinov2", {"qkv_bias": False, "num_hidden_layers": 1}, 1),
    ],
)
def test_dinov2_variants_match_transformers(tmp_path, architecture, config_options, patch_offset):
    model = save_model(tmp_path, architecture, DINOV2_SIZES | config_options)
    backbone = load_named_backbone(tmp_path, precision="float32")
    for grid_shape in [(1, 1), (3, 11), (7, 7)]:
        pixels = draw_pixels(grid_shape, 14)
        expected = compute_expected_features(model, normalize_for_imagenet(pixels), grid_shape, patch_offset)
        np.testing.assert_allclose(backbone.compute_features(pixels, grid_shape), expected, atol=2e-4)


def test_dinov2_digest_ignores_tensor_names_sharding_dtype_and_classifier(tmp_path):
    model = save_model(tmp_path / "plain", "Dinov2", DINOV2_SIZES).bfloat16()
    model.save_pretrained(tmp_path / "bfloat16")
    model.float().save_pretrained(tmp_path / "sharded", max_shard_size=10_000)
    model.save_pretrained(tmp_path / "renamed", save_original_format=False)
    classifier = transformers.Dinov2ForImageClassification(model.config)
    classifier.dinov2 = model
    classifier.save_pretrained(tmp_path / "classifier")
    digests = {path.name: load_named_backbone(path).digests for path in tmp_path.iterdir()}
    assert digests.pop("plain") != digests["bfloat16"]
    assert len(set(digests.values())) == 1


def test_dinov2_stays_in_float32_if_quantization_changes_its_features(tmp_path):
    model = save_model(tmp_path, "Dinov2", DINOV2_SIZES)
    for layer in model.encoder.layer:  # one huge input channel leaves no precision for the others
        layer.norm2.bias.data[0] = 1e4
        layer.mlp.fc1.weight.data[:, 0] = 0
        layer.mlp.fc2.weight.data *= 100
    model.save_pretrained(tmp_path)
    assert resolve_backbone(BackboneConfig(name=str(tmp_path))).precision == "float32"


def test_exported_transformer_matches_transformers_and_is_cached(tmp_path, monkeypatch):
    model = save_model(tmp_path, "ViT", VIT_SIZES, processor="ViT")
    settings = resolve_backbone(BackboneConfig(name=str(tmp_path)))
    pixels = draw_pixels((3, 5), 16)
    expected = compute_expected_features(model, pixels / 127.5 - 1, (3, 5), 1, interpolate_pos_encoding=True)

    monkeypatch.setitem(sys.modules, "segcrf.features.backbones.export", None)
    np.testing.assert_allclose(load_backbone(settings).compute_features(pixels, (3, 5)), expected, atol=2e-4)
    gray_image = draw_pixels((80, 115), 1)[..., :1]
    values = embed_image(settings, gray_image.shape, gray_image.__getitem__)
    assert values.shape == (7, 10, 24)
    assert values.std(axis=(0, 1)).mean() > 1

    weights_path = tmp_path / "model.safetensors"
    tensors = safetensors_torch.load_file(weights_path)
    safetensors_torch.save_file(dict(zip(map(str, range(len(tensors))), tensors.values(), strict=True)), weights_path)
    assert load_named_backbone(tmp_path).digests[0] == settings.digest


def test_yolos_features_skip_the_trailing_detection_tokens(tmp_path):
    options = VIT_SIZES | {"image_size": [64, 96], "num_detection_tokens": 5}
    model = save_model(tmp_path, "Yolos", options, processor="Yolos")
    pixels = draw_pixels((4, 6), 16)
    expected = compute_expected_features(model, normalize_for_imagenet(pixels), (4, 6), patch_offset=1)
    np.testing.assert_allclose(load_named_backbone(tmp_path).compute_features(pixels, (4, 6)), expected, atol=2e-4)


@pytest.mark.slow
def test_mobilevit_gets_bgr_from_0_to_1(tmp_path):
    options = {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "num_attention_heads": 2, "image_size": 128}
    model = save_model(tmp_path, "MobileViT", options, processor="MobileViT")
    pixels = draw_pixels((8, 8), 16)
    expected = compute_expected_features(model, pixels[..., ::-1] / 255, (8, 8), patch_offset=0)
    np.testing.assert_allclose(load_named_backbone(tmp_path).compute_features(pixels, (8, 8)), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("architecture", "config_options"),
    [
        ("ResNet", {"embedding_size": 8, "hidden_sizes": [8, 8, 8], "depths": [1, 1, 1]}),
        ("ConvNext", {"hidden_sizes": [8] * 4, "depths": [1] * 4}),
    ],
)
def test_convolutional_networks_embed_images_of_any_size_and_band_count(tmp_path, architecture, config_options):
    save_model(tmp_path, architecture, config_options, processor="ConvNext")
    settings = resolve_backbone(BackboneConfig(name=str(tmp_path)))
    image = draw_pixels((80, 115), 1)[..., :1]
    values = embed_image(settings, image.shape, image.__getitem__)
    assert values.shape == (7, 10, 24)
    assert values.std(axis=(0, 1)).mean() > 1
    assert embed_image(settings, (3, 30), image.__getitem__).shape == (1, 3, 24)


@pytest.mark.parametrize(
    ("architecture", "config_options", "processor", "expected_message"),
    [
        ("ViT", VIT_SIZES, None, "no preprocessor_config.json"),
        ("ViTMAE", VIT_SIZES, "ViT", "50 tokens for 196 patches"),
        ("ViTMAE", VIT_SIZES | {"mask_ratio": 0.0}, "ViT", "row-major order"),
        ("Swin", {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1]}, "ViT", "one patch_size"),
        ("Bert", VIT_SIZES | {"vocab_size": 4}, "ViT", "not a model of images"),
        ("Dinov2", DINOV2_SIZES | {"hidden_act": "relu"}, None, "hidden_act = 'relu'"),
    ],
)
def test_unsupported_backbone_is_refused_by_name(tmp_path, architecture, config_options, processor, expected_message):
    save_model(tmp_path, architecture, config_options, processor)
    with pytest.raises(segcrf.SegcrfError, match=expected_message) as caught:
        load_named_backbone(tmp_path)
    assert str(caught.value).startswith(f"Cannot load the backbone {tmp_path}: ")


def test_timm_model_is_refused_as_such(tmp_path):
    save_model(tmp_path, "ViT", VIT_SIZES)
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": {}}))
    with pytest.raises(segcrf.SegcrfError, match="it is a timm model"):
        load_named_backbone(tmp_path)


@pytest.mark.parametrize(
    ("file_name", "expected"), [("model.safetensors", "is damaged"), ("config.json", "not a JSON")]
)
def test_truncated_file_is_named(tmp_path, file_name, expected):
    save_model(tmp_path, "Dinov2", DINOV2_SIZES)
    path = tmp_path / file_name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(segcrf.SegcrfError, match=f"{file_name} .*{expected}"):
        load_named_backbone(tmp_path)


def test_export_without_torch_gives_install_command(tmp_path, monkeypatch):
    save_model(tmp_path, "ViT", VIT_SIZES, processor="ViT")
    monkeypatch.delitem(sys.modules, "segcrf.features.backbones.export", raising=False)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(segcrf.SegcrfError, match=r"needs torch\. .* '\.\[torch\]'"):
        load_named_backbone(tmp_path)


def test_refine_accepts_torch_tensors():
    image, _, logits = generate_noisy_scene(0)
    batch = torch.from_numpy(logits).permute(2, 0, 1)[None].bfloat16().requires_grad_()
    result = segcrf.refine(torch.from_numpy(image), logits=batch)
    assert np.mean(result.labels == segcrf.refine(image, logits=logits).labels) > 0.995
