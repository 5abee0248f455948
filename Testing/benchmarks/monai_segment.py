"""The peer for `segment`: our network, file to file, through MONAI's usual transforms and sliding window.

It makes as many passes as we do, all in one process. Like ours, the later ones cover only the first one's detections.
It runs torch's own kernels, as a network built from MONAI's layers would.
"""

import sys
from pathlib import Path

import torch
from monai import transforms
from monai.inferers import sliding_window_inference

from pca_synth.geometry.grid import Grid
from pca_synth.geometry.intensity import AIR_HU, BACKGROUND, DENSEST_HU, IntensityScale
from pca_synth.geometry.volume import Volume, find_bounding_box
from pca_synth.inference.model_file import load_model
from pca_synth.inference.segmenter import TTA_TRANSFORMS
from pca_synth.networks import convolution, renorm
from pca_synth.networks.precision import get_autocast_dtype, run_network

model, out, *scans = sys.argv[1:]
convolution.suits_cpu_kernels = renorm.suits_cpu_kernels = lambda _: False
trained = load_model(Path(model))
plan, network = trained.card.plan, trained.networks[0].eval()
preprocessing = transforms.Compose(
    [
        transforms.LoadImaged("image", ensure_channel_first=True),
        transforms.Orientationd("image", "SPL"),
        transforms.CropForegroundd(
            "image", "image", select_fn=lambda values: values > -500, margin=15, allow_smaller=True
        ),
        transforms.Spacingd("image", plan.spacing, dtype="float32"),
    ]
)


def predict_probabilities(image, is_mirrored=False):
    logits = sliding_window_inference(
        (image.flip(-1) if is_mirrored else image)[None, None],
        plan.patch_size,
        4,
        lambda window: run_network(network, window, get_autocast_dtype("cpu")),
        mode="gaussian",
        cval=BACKGROUND,
    )[0]
    return (logits[list(plan.mirror)].flip(-1) if is_mirrored else logits).sigmoid()


@torch.no_grad()
def segment_file(path):
    case = preprocessing({"image": path})
    values = case["image"][0].numpy()
    scale = IntensityScale(AIR_HU, DENSEST_HU, True)
    image = torch.from_numpy(scale.apply(Volume(values, Grid.from_shape(values.shape, 1))).array)
    probabilities = predict_probabilities(image)
    if box := find_bounding_box((probabilities.amax(dim=0) > 0.5).numpy(), 3):
        passes = [
            predict_probabilities(image[box], bool(mirrored and plan.mirror)) for mirrored, _ in TTA_TRANSFORMS[1:]
        ]
        probabilities[:, *box] = sum(passes, probabilities[:, *box]) / len(TTA_TRANSFORMS)
    probabilities = transforms.Invertd("result", preprocessing, "image", nearest_interp=False)(
        case | {"result": type(case["image"])(probabilities).copy_meta_from(case["image"])}
    )["result"]
    labels = probabilities[:1].to(torch.uint8).zero_()
    for channel in range(len(probabilities)):
        labels[probabilities[channel : channel + 1] > 0.5] = channel + 1
    transforms.SaveImage(out, output_dtype="uint8", resample=False, print_log=False, data_root_dir=root)(labels)


root = str(Path(scans[0]).parents[1])
for scan in scans:
    segment_file(scan)
