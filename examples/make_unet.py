"""Train the example UNet, and write it with its sample images.

    python examples/make_unet.py

The network marks the discs in a picture of discs, boxes and lines. It takes RGB / 255 of any size
that divides by 4, and returns one logit for each pixel. Needs torch, onnx and pillow, and a few
minutes of one core. It is seeded, but another torch or CPU may round differently.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import onnx
import torch
from PIL import Image, ImageDraw
from torch import nn

STEPS, BATCH, TRAINING_SIZE, SAMPLE_SIZE, SAMPLES = 700, 8, 40, 64, 16


def block(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    """Channels come in multiples of 32, which is what INT8 kernels work on."""

    def __init__(self) -> None:
        super().__init__()
        self.down1 = nn.Sequential(block(3, 32), block(32, 32))
        self.down2 = nn.Sequential(nn.MaxPool2d(2), block(32, 64), block(64, 64))
        self.bottom = nn.Sequential(nn.MaxPool2d(2), block(64, 64))
        self.up2, self.merge2 = nn.ConvTranspose2d(64, 64, 2, stride=2), block(128, 64)
        self.up1, self.merge1 = nn.ConvTranspose2d(64, 32, 2, stride=2), block(64, 32)
        self.head = nn.Conv2d(32, 1, 1)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        full = self.down1(image)
        half = self.down2(full)
        half = self.merge2(torch.cat([half, self.up2(self.bottom(half))], 1))
        return self.head(self.merge1(torch.cat([full, self.up1(half)], 1)))


def draw_scene(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    """An RGB picture, and the mask of its visible discs."""
    corners = rng.integers(0, 110, (2, 2, 3), np.uint8)
    picture = Image.fromarray(corners).resize((size, size), Image.Resampling.BILINEAR)
    mask = Image.new("L", (size, size))
    for _ in range(size * size // 450 + 1):
        x, y, radius = *rng.integers(0, size, 2).tolist(), int(rng.integers(4, 9))
        box = (x - radius, y - radius, x + radius, y + radius)
        shape = rng.choice(["ellipse", "rectangle", "line"], p=[0.5, 0.35, 0.15])
        colour = tuple(rng.integers(70, 256, 3).tolist())
        getattr(ImageDraw.Draw(picture), shape)(box, fill=colour)
        getattr(ImageDraw.Draw(mask), shape)(box, fill=int(shape == "ellipse"))
    grain = rng.normal(0, 3, (size, size, 1))
    return np.clip(np.asarray(picture) + grain, 0, 255).astype(np.uint8), np.asarray(mask)


def draw_batch(rng: np.random.Generator, count: int, size: int) -> tuple[torch.Tensor, ...]:
    pictures, masks = zip(*(draw_scene(rng, size) for _ in range(count)), strict=True)
    images = torch.tensor(np.stack(pictures)).permute(0, 3, 1, 2) / 255
    return images, torch.tensor(np.stack(masks))[:, None].float()


def train(rng: np.random.Generator) -> UNet:
    model = UNet()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=STEPS)
    for _ in range(STEPS):
        images, masks = draw_batch(rng, BATCH, TRAINING_SIZE)
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(images), masks).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the example UNet.")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent)
    folder = parser.parse_args().folder
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = train(np.random.default_rng(0))

    images, masks = draw_batch(np.random.default_rng(1), 64, SAMPLE_SIZE)
    with torch.no_grad():
        found, wanted = model(images) > 0, masks > 0
    print(f"IoU on 64 new pictures: {(found & wanted).sum() / (found | wanted).sum():.3f}")

    (folder / "images").mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(2)
    for index in range(SAMPLES):
        picture = Image.fromarray(draw_scene(rng, SAMPLE_SIZE)[0])
        picture.save(folder / "images" / f"{index:02}.png", optimize=True)
    axes = {0: "batch", 2: "height", 3: "width"}
    torch.onnx.export(
        model,
        (images[:1],),
        str(folder / "unet.onnx"),
        input_names=["image"],
        output_names=["mask"],
        dynamic_axes={"image": axes, "mask": axes},
        opset_version=17,
        dynamo=False,
    )
    exported = onnx.load(folder / "unet.onnx")
    exported.metadata_props.add(key="trtq.preprocess", value="unit")
    onnx.save(exported, folder / "unet.onnx")


if __name__ == "__main__":
    main()
