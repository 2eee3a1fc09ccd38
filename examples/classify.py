"""Exports a pretrained ResNet-18 and classifies a photograph with eager PyTorch and both runtimes."""

import sys
import tempfile
from pathlib import Path

import timm
import torch
from executorch.exir import to_edge_transform_and_lower
from PIL import Image
from sklearn.datasets import load_sample_image

from xnnlower import XnnpackPartitioner, runtime
from xnnlower.runtime.accuracy import relative_error
from xnnlower.runtime.timing import time_in_turns
from xnnlower.stock import runtime as stock_runtime

THREADS = 2


@torch.no_grad()
def main() -> int:
    print("Loading ResNet-18", flush=True)
    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    # "china.jpg" is by danielbuechele on Flickr, CC BY 2.0, as shipped with scikit-learn.
    image = prepare(Image.fromarray(load_sample_image("china.jpg")))[None].contiguous()

    print("Exporting and lowering", flush=True)
    partitioner = XnnpackPartitioner()
    edge = to_edge_transform_and_lower(torch.export.export(model, (image,)), partitioner=[partitioner])
    delegates = edge.exported_program().graph.find_nodes(op="get_attr")
    print(f"Delegates: {len(delegates)}. Operators outside: {len(partitioner.report)}.")

    torch.set_num_threads(THREADS)
    stock_runtime.set_threads(THREADS)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "resnet18.pte")
        path.write_bytes(edge.to_executorch().buffer)
        stock, ours = stock_runtime.load(path), runtime.load(path, threads=THREADS)
    runners = {
        "eager": lambda: model(image),
        "stock runtime": lambda: stock(image)[0],
        "xnnlower runtime": lambda: torch.from_numpy(ours(image.numpy())[0]),
    }

    labels, expected = timm.data.ImageNetInfo(), model(image)
    agree = True
    for name, milliseconds in time_in_turns(runners).items():
        logits = runners[name]()
        agree &= relative_error(logits.numpy(), expected.numpy()) < 1e-4
        shares, classes = logits[0].softmax(0).topk(3)
        names = (labels.index_to_description(index).split(",")[0] for index in classes.tolist())
        top = ", ".join(f"{label} {share:.1%}" for label, share in zip(names, shares, strict=True))
        print(f"{name:17}{milliseconds:6.1f} ms  {top}")
    print("They agree." if agree else "They DISAGREE.")
    return not agree


if __name__ == "__main__":
    sys.exit(main())
