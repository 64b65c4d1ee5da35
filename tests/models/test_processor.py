import pytest

from inferq.errors import InferqError
from inferq_models.formats.hf_processor import parse, with_class
from inferq_models.images.geometry import resized_size


def kind(name, **settings):
    return {"image_processor_type": f"{name}ImageProcessor", **settings}


@pytest.mark.parametrize(
    ("config", "resized", "result"),
    [
        ({"size": 100}, (100, 100), (100, 100)),
        ({"size": {"height": 10, "width": 20}}, (10, 20), (10, 20)),
        ({"size": {"shortest_edge": 100}, "crop_size": 90}, (100, 133), (90, 90)),
        ({"do_resize": False}, (300, 400), None),
        ({"feature_extractor_type": "CLIPFeatureExtractor", "size": 224, "crop_size": 224}, (224, 298), (224, 224)),
        (with_class({"size": 256}, "dinov2"), (256, 341), (224, 224)),
        (kind("ConvNext", size=224), (256, 341), (224, 224)),
        (kind("ConvNext"), (384, 384), (384, 384)),
        (kind("Detr"), (800, 1066), None),
        (kind("Detr", size=800, max_size=1000), (750, 1000), None),
        (kind("Siglip", size=224), (224, 298), None),
        (kind("Sam"), (768, 1024), (1024, 1024)),
    ],
)
def test_sizes(config, resized, result):
    preprocess = parse(config)
    assert (resized_size(300, 400, preprocess), preprocess.fixed_size) == (resized, result)


def test_normalising():
    steps = parse({"image_mean": [0, 0.5, 1], "image_std": 0.5, "rescale_factor": 0.01})
    assert (steps.scale, steps.offset) == ((0.02,) * 3, (0, -1, -2))
    assert parse({"do_rescale": False, "do_normalize": False}).scale == (1, 1, 1)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"do_flip_channel_order": True}, "do_flip_channel_order"),
        ({"size_divisor": 32}, "size_divisor"),
        ({"size": {"max_height": 5, "max_width": 5}}, "max_height"),
        ({"size": 0}, "size"),
        ({"resample": 9}, "resample"),
        ({"image_mean": [0.5, 0.5]}, "image_mean"),
        ({"image_std": 0}, "image_std"),
        ({"do_center_crop": True}, "crop_size"),
        (kind("Donut"), "DonutImageProcessor"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(config, words):
    with pytest.raises(InferqError, match=words):
        parse(config)
