"""Small patched models in each form that a user can save. `python -m tests.saved_models FILE` writes a release's."""

import io
import sys
import zipfile

import torch

import dispatch

WIDTH = 128
QUANTIZE = (None, "fp8", "fp8_fast", "fp8_block", "mxfp8", "mxfp4")


def patched_model(quantize, seed=0):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, 16, dtype=torch.bfloat16)).requires_grad_(False).eval()
    dispatch.patch(model, quantize)
    return model


def load_state_dict(file, quantize):
    model = patched_model(quantize, seed=1)
    model.load_state_dict(torch.load(file))
    return model


LOADERS = {
    "state_dict": load_state_dict,
    "pickle": lambda file, _: torch.load(file, weights_only=False),
    "export": lambda file, _: torch.export.load(file).module(),
}


def main(path):
    torch.manual_seed(2)
    x = torch.randn(3, WIDTH, dtype=torch.bfloat16)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for quantize in QUANTIZE:
            model = patched_model(quantize)
            exported = torch.export.export(model, (x,), strict=True)
            for node in exported.graph.nodes:
                node.meta.pop("stack_trace", None)  # it holds local paths
            forms = {"example": (x, model(x)), "state_dict": model.state_dict(), "pickle": model, "export": exported}
            for form, value in forms.items():
                (torch.export.save if form == "export" else torch.save)(value, file := io.BytesIO())
                archive.writestr(f"{quantize}/{form}", file.getvalue())


if __name__ == "__main__":
    main(sys.argv[1])
