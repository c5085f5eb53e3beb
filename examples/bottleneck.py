"""Train a bottleneck of your own, cut a model inside it, and compare that with Cutline's codecs.

python examples/bottleneck.py resnet18.a1_in1k photos/ --after layer3 --out bundles/

The model is one of timm's ResNets. Half of the photos train the bottleneck and fit Cutline's codec, with no labels,
and the other half test both. It needs the extras `models`, `prepare` and `server`.
"""

import argparse
import copy
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path
from statistics import fmean, median

import timm
import torch
from PIL import Image
from torch import nn

import cutline

UPLINK_MBPS = 5.85  # Cutline's link `4g`


@torch.no_grad()
def features_of(model, after, photos):
    """Returns what the block `after` makes of each photo."""
    made = []
    with model.get_submodule(after).register_forward_hook(lambda block, args, out: made.append(out.clone())):
        for batch in photos.split(16):
            model(batch)
    return torch.cat(made)


def trained_bottleneck(features, channels, steps):
    """Returns an encoder to so many channels and a decoder, which have learnt to give these features back."""
    width = features.shape[1]
    encoder = nn.Conv2d(width, channels, 1)
    decoder = nn.Sequential(nn.Conv2d(channels, width, 1), nn.ReLU())  # a ResNet's blocks end in a ReLU too
    nn.init.constant_(decoder[0].bias, features.std())  # so that the ReLU starts with no dead channel
    both = nn.Sequential(encoder, decoder)
    optimiser = torch.optim.Adam(both.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, steps)
    for _ in range(steps):
        batch = features[torch.randint(len(features), (8,))]
        optimiser.zero_grad()
        nn.functional.mse_loss(both(batch), batch).backward()
        optimiser.step()
        schedule.step()
    return encoder, decoder


def with_bottleneck(model, after, encoder, decoder):
    """Returns a copy of the model, in which `AFTER.encoder` is a layer and so a cut."""
    model = copy.deepcopy(model)
    parts = OrderedDict(block=model.get_submodule(after), encoder=encoder, decoder=decoder)
    model.set_submodule(after, nn.Sequential(parts))
    return model


def compare(url, name, cut, codec, photos, classes):
    """Prints one row. `classes` are the original model's answers, so the bottleneck's own loss counts too."""
    with cutline.connect(url, name, cut=cut, codec=codec, fallback=False, deadline_ms=60_000) as split:
        results = [split.run(photo) for photo in photos.split(1)]
    agreement = (torch.cat([result.output for result in results]).argmax(1) == classes).double().mean()
    kb = fmean(result.bytes_sent for result in results) / 1000
    ms = median(result.timings["total"] for result in results)
    print(f"{name:12}{cut:18}{codec:9}{kb:7.1f}{ms:7.1f}{ms + 8 * kb / UPLINK_MBPS:11.1f}{agreement:11.1%}")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model", help="a name in timm")
parser.add_argument("photos", type=Path, help="a folder of a few hundred JPEG or PNG files")
parser.add_argument("--after", required=True, help="the block that the bottleneck follows")
parser.add_argument("--out", type=Path, required=True, help="the folder for the two bundles")
parser.add_argument("--channels", type=int, default=64, help="how many channels are sent")
parser.add_argument("--steps", type=int, default=2000, help="how many batches it trains on")
options = parser.parse_args()
after, out = options.after, options.out

torch.manual_seed(0)
model = timm.create_model(options.model, pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
files = sorted(file for file in options.photos.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg", ".png"))
if len(files) < 20:
    parser.error(f"{options.photos} has {len(files)} photos. Give at least 20, and better a few hundred.")
photos = torch.stack([transform(Image.open(file).convert("RGB")) for file in files])
training, unseen = photos[0::2], photos[1::2]

encoder, decoder = trained_bottleneck(features_of(model, after, training), options.channels, options.steps)
models = {"original": model, "bottleneck": with_bottleneck(model, after, encoder, decoder)}
for name, one in models.items():
    cutline.prepare(one, (training[:1],), out / name, preprocess=transform, task="classification")
trials = cutline.calibrate(out / "original", training, cuts=after, codecs="fitted3")
fitted = sorted({trial["codec"] for trial in trials if trial["codec"].startswith("fitted")})

with torch.no_grad():
    classes = torch.cat([model(batch) for batch in unseen.split(16)]).argmax(1)
routes = [("original", "input", "jpeg90"), ("original", "input", "jpeg75")]
routes += [("original", after, codec) for codec in ("zstd", "q4", "q2", *fitted)]
routes += [("bottleneck", f"{after}.encoder", codec) for codec in ("zstd", "q4", "q2")]

serve = [sys.executable, "-m", "cutline", "serve", "--port", "0", *(out / name for name in models)]
with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
    try:
        url = next(line.split()[2] for line in server.stderr if line.startswith("Serving at"))
        print(f"{'model':12}{'cut':18}{'codec':9}{'kB':>7}{'ms':>7}{'+ 4G, ms':>11}{'agreement':>11}")
        for route in routes:
            compare(url, *route, unseen, classes)
    finally:
        server.terminate()
print(f"Agreement is with the original model's top class, on {len(unseen)} photos that were not trained on.")
print(f"Both ends are this machine. '+ 4G' adds the upload's calculated time at {UPLINK_MBPS} Mbit/s.")
