"""PyTorch files and hub models that are converted on the caller's side."""

import numpy as np
import pytest

from inferq_models.images.feed import feed
from inferq_models.images.pixels import to_pixels
from tests.models.kit import encode, photo, runner

pytestmark = [pytest.mark.export, pytest.mark.usefixtures("torch"), pytest.mark.filterwarnings("ignore:`torch.jit")]

X = np.linspace(-1, 1, 12, dtype="f").reshape(3, 4)
EXAMPLE = {"example_inputs": {"input": X[:1]}}


@pytest.fixture
def net(torch):
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Dropout(), torch.nn.Linear(8, 2)).eval()


def assert_matches(prepared, net, torch):
    actual = runner(prepared).run({"input": X}, ["output"])["output"]
    np.testing.assert_allclose(actual, net(torch.from_numpy(X)).detach(), atol=1e-5)


def test_an_exported_program_needs_no_example(upload, tmp_path, torch, net):
    program = torch.export.export(net, (torch.ones(2, 4),), dynamic_shapes=({0: torch.export.Dim("rows")},))
    torch.export.save(program, tmp_path / "net.pt2")
    assert_matches(upload(tmp_path / "net.pt2", max_batch=8)[0], net, torch)


@pytest.mark.parametrize("traced", [False, True])
def test_torchscript(upload, refusal, tmp_path, torch, net, traced):
    from torch.jit import _script, _trace  # Earlier releases of torch, which wrote such files, had public names.

    (_trace.trace(net, torch.ones(1, 4)) if traced else _script.script(net)).save(tmp_path / "net.pt")
    assert "--example-input input=FILE.npy" in refusal(tmp_path / "net.pt")
    assert "shapes cannot be multiplied" in refusal(tmp_path / "net.pt", local={"example_inputs": {"input": X.T}})
    assert_matches(upload(tmp_path / "net.pt", local=EXAMPLE, max_batch=8)[0], net, torch)


def test_the_command_ends_quietly_after_a_conversion(own_cli, tmp_path, torch, net):
    torch.export.save(torch.export.export(net, (torch.ones(2, 4),)), tmp_path / "net.pt2")
    done = own_cli("models", "add", "net", tmp_path / "net.pt2")
    assert "Added net:1" in done.stdout + done.stderr and "leaked" not in done.stderr


def test_a_pickle_needs_trust(upload, refusal, tmp_path, torch, net):
    torch.save(net, tmp_path / "net.pth")
    assert "--trust-pickle" in refusal(tmp_path / "net.pth", local=EXAMPLE)
    assert_matches(upload(tmp_path / "net.pth", local={**EXAMPLE, "trust_pickle": True})[0], net, torch)
    torch.save(net.state_dict(), tmp_path / "weights.pth")
    assert "weights alone" in refusal(tmp_path / "weights.pth", local={**EXAMPLE, "trust_pickle": True})


def test_a_pickle_inside_an_exported_program_needs_trust(refusal, tmp_path, torch, net):
    program = torch.export.export(net, (torch.ones(2, 4),))
    program._example_inputs = ((np.ones(1),), {})
    torch.export.save(program, tmp_path / "net.pt2")
    assert "--trust-pickle" in refusal(tmp_path / "net.pt2")


def test_a_conversion_that_gives_other_results_is_refused(refusal, tmp_path, torch):
    class Noisy(torch.nn.Module):
        def forward(self, x):
            return x + torch.rand_like(x)

    torch.export.save(torch.export.export(Noisy(), (torch.ones(2, 4),)), tmp_path / "net.pt2")
    assert "differs from torch's" in refusal(tmp_path / "net.pt2")


def test_an_inner_value_may_be_called_embedding(upload, tmp_path, torch):
    class Words(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(5, 3)

        def forward(self, input):
            return {"embedding": self.table(input).mean(1)}

    model, ids = Words().eval(), torch.tensor([[0, 1], [1, 1]])
    torch.export.save(torch.export.export(model, (ids,)), tmp_path / "words.pt2")
    (prepared,) = upload(tmp_path / "words.pt2", normalize=True)
    expected = torch.nn.functional.normalize(model(ids)["embedding"])
    np.testing.assert_allclose(runner(prepared).run({"input": ids.numpy()}, ())["embedding"], expected, atol=1e-6)


def test_resnet(from_hub):
    (resnet,) = from_hub("microsoft/resnet-50")
    assert (resnet.spec.embedding_shape(), resnet.spec.embedding_shape("logits")) == ((2048,), (1000,))
    assert resnet.spec.max_batch == 256
    assert (resnet.folder / resnet.spec.outputs[0].labels).read_text().startswith("tench")


def test_detr_takes_pictures_of_any_shape(from_hub):
    (detr,) = from_hub("facebook/detr-resnet-50")
    picture = to_pixels(encode(photo().resize((600, 100))), detr.spec.image.preprocess, max_pixels=10**6, name="it")
    outputs = runner(detr).run(feed(detr.spec, picture), ())
    assert {name: each.shape for name, each in outputs.items()} == {"logits": (1, 100, 92), "pred_boxes": (1, 100, 4)}
    assert (detr.folder / detr.spec.outputs[0].labels).read_text().splitlines()[17] == "cat"
