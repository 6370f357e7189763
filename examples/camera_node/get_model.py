"""Write resnet18.onnx and classes.txt into this folder, from the downloads that third_party/lock.json pins."""

import json
import sys
from pathlib import Path

HERE = Path(__file__).absolute().parent
sys.path.insert(0, str(HERE.parent.parent))
from tools import fetch, resnet18_onnx  # noqa: E402

resnet18_onnx.convert(fetch.fetch("resnet18") / "model.safetensors", HERE / "resnet18.onnx")
names = json.loads((fetch.fetch("class_names") / "config.json").read_bytes())["id2label"]
(HERE / "classes.txt").write_text("".join(f"{names[str(number)]}\n" for number in range(len(names))))
