"""The graphs that inferq builds, and its preprocessing, against transformers itself."""

import json

import numpy as np
import pytest

from inferq.specs import ImageInput, ModelSpec, TensorSpec
from inferq_models.formats import hf_processor
from inferq_models.images.feed import feed
from inferq_models.images.pixels import to_pixels
from tests.models.kit import embedder, encode, photo, runner, write

pytestmark = [pytest.mark.export, pytest.mark.usefixtures("torch")]

TOWER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 40, "patch_size": 8}
MLP = {**TOWER, "intermediate_size": 48}


def saved(model, folder, steps):
    """Initial weights hide mistakes: biases are zero and scales one."""
    for parameter in model.parameters():
        parameter.add_(parameter.clone().normal_(std=0.1))
    model.eval().save_pretrained(folder)
    return write(folder, {"preprocessor_config.json": steps})


@pytest.mark.parametrize(
    ("architecture", "settings", "size", "field"),
    [
        ("ViTModel", MLP, (40, 40), "last_hidden_state"),
        ("ViTModel", {**MLP, "qkv_bias": False, "hidden_act": "gelu_new"}, (40, 40), "last_hidden_state"),
        ("ViTForImageClassification", MLP, (40, 40), "logits"),
        ("Dinov2Model", TOWER, (24, 59), "pooler_output"),
        ("Dinov2Model", {**TOWER, "use_swiglu_ffn": True}, (40, 40), "pooler_output"),
        ("Dinov2ForImageClassification", TOWER, (40, 40), "logits"),
        ("SiglipVisionModel", MLP, (40, 40), "pooler_output"),
        ("SiglipForImageClassification", {"vision_config": MLP}, (40, 40), "logits"),
        ("CLIPForImageClassification", {"vision_config": MLP}, (40, 40), "logits"),
        ("Dinov2WithRegistersModel", TOWER, (24, 56), "pooler_output"),
        ("CLIPVisionModel", MLP, (40, 40), "pooler_output"),
        ("CLIPVisionModelWithProjection", MLP, (40, 40), "image_embeds"),
        ("CLIPModel", {"vision_config": MLP, "text_config": MLP}, (40, 40), "pooler_output"),
    ],
)
def test_vision_transformers(upload, tmp_path, torch, transformers, architecture, settings, size, field):
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**settings))
    mean, std = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
    steps = {"do_center_crop": False, "size": list(size), "image_mean": mean, "image_std": std}
    (prepared,) = upload(saved(model, tmp_path, steps))

    picture = photo().resize(size[::-1])
    values = torch.tensor((np.asarray(picture) / 255 - mean) / std).permute(2, 0, 1)[None].float()
    expected = getattr(model, "get_image_features", model)(pixel_values=values)[field][0].numpy()
    actual = embedder(prepared, "logits" if field == "logits" else None)(encode(picture))
    np.testing.assert_allclose(actual, expected[0] if expected.ndim == 2 else expected, atol=2e-4)


@pytest.mark.parametrize("with_mask", [False, True])
def test_segment_anything(upload, tmp_path, torch, transformers, with_mask):
    vision = {**TOWER, "image_size": 128, "patch_size": 16, "window_size": 3, "global_attn_indexes": [1], "mlp_dim": 48}
    config = transformers.SamConfig(vision_config=vision, prompt_encoder_config={"image_size": 128})
    model = transformers.SamModel(config)
    model.shared_image_embedding.positional_embedding.normal_()
    steps = {"size": {"longest_edge": 128}, "pad_size": {"height": 128, "width": 128}}
    encoder, decoder = upload(saved(model, tmp_path, steps))
    model = transformers.SamModel.from_pretrained(tmp_path)

    picture, reference = photo().resize((128, 96)), transformers.SamImageProcessorPil(**steps)
    expected = model.get_image_embeddings(reference(picture, return_tensors="pt").pixel_values)
    embedding = embedder(encoder)(encode(picture))
    np.testing.assert_allclose(embedding, expected, atol=5e-4)

    clicks, box, mask = (
        torch.tensor([[30.0, 40], [90, 20]]),
        torch.tensor([10.0, 15, 100, 80]),
        torch.randn(1, 1, 32, 32),
    )
    prompt = {"input_points": clicks[None, None], "input_labels": torch.tensor([[[1, 0]]])}
    prompt |= {"input_boxes": box[None, None], "input_masks": mask} if with_mask else {}
    results = [model(image_embeddings=expected, multimask_output=several, **prompt) for several in (False, True)]
    low_res = torch.cat([each.pred_masks for each in results], 2)
    inputs = {
        "image_embeddings": embedding,
        "point_coords": torch.cat([clicks, box.view(2, 2) if with_mask else torch.zeros(1, 2)])[None],
        "point_labels": [[1, 0, 2, 3] if with_mask else [1, 0, -1]],
        "mask_input": mask,
        "has_mask_input": [with_mask],
        "orig_im_size": [300, 400],
    }
    actual = runner(decoder).run({name: np.asarray(each, np.float32) for name, each in inputs.items()}, ())
    wanted = {
        "low_res_masks": low_res[0],
        "iou_predictions": torch.cat([each.iou_scores for each in results], 2)[0],
        "masks": reference.post_process_masks(low_res, [[300, 400]], [[96, 128]], binarize=False)[0],
    }
    for name, value in wanted.items():
        np.testing.assert_allclose(actual[name], value, atol=1e-3 * float(value.abs().max()), err_msg=name)


@pytest.mark.parametrize(
    "name",
    [
        "ViT",
        "Beit",
        "Bit",
        "Blip",
        "CLIP",
        "ConditionalDetr",
        "ConvNext",
        "DeformableDetr",
        "DeiT",
        "Detr",
        "MobileNetV1",
        "MobileNetV2",
        "RTDetr",
        "Sam",
        "Segformer",
        "Siglip",
    ],
)
def test_each_processor_class_and_its_defaults(transformers, name):
    reference = getattr(transformers, f"{name}ImageProcessorPil")
    if getattr(reference, "is_dummy", False):
        pytest.skip(f"transformers' {name} processor needs torchvision")
    picture = photo().resize((233, 407))
    expected = reference()(picture, return_tensors="np").pixel_values
    for config in ({"image_processor_type": f"{name}ImageProcessor"}, json.loads(reference().to_json_string())):
        steps = hf_processor.parse(config)
        inputs = (TensorSpec(name="x", datatype="FP32", shape=None),)
        spec = ModelSpec(name="m", version=1, inputs=inputs, outputs=(), image=ImageInput(name="x", preprocess=steps))
        actual = feed(spec, to_pixels(encode(picture), steps, max_pixels=10**6, name="it"))["x"]
        assert actual.shape == expected.shape
        assert np.abs(actual - expected).mean() < 0.5 * max(steps.scale)
