"""The Dockerfile's steps, run without Docker. An environment that sees an engine stands for the base image."""

import json
import re
import shutil

from tests.support import ROOT
from tests.support.processes import run

DOCKERFILE = (ROOT / "Dockerfile").read_text()


class Image:
    def __init__(self, root):
        self.root = root
        self.env = {"ENGINE_PYTHON": str(root / "base/bin/python"), "BASE_PATH": str(root / "runpod-volume")}
        self.env |= {"BAKED_MODEL_DIR": str(root / "baked-model")}

    def words(self, pattern):
        """Of the Dockerfile, with its absolute paths moved under this image's root."""
        words = re.search(pattern, DOCKERFILE)[1].replace('"', "").replace(",", "").split()
        return [f"{self.root}{word}" if word.startswith("/") else word for word in words]

    def run_step(self, script, **env):
        return run(*self.words(rf"(bash builder/{script} [^&\n]*)"), env=self.env | env, cwd=self.root / "app")


def build_image(root, engine):
    image = Image(root)
    run("uv", "venv", "--python", engine, root / "base")
    (packages,) = engine.parents[1].glob("lib/*/site-packages")
    (root / "base" / packages.relative_to(engine.parents[1]) / "engine.pth").write_text(
        f"import site; site.addsitedir('{packages}')"
    )
    for line in re.findall(r"^COPY (.*)", DOCKERFILE, re.MULTILINE):
        *sources, target = line.split()
        (root / "app" / target).mkdir(parents=True, exist_ok=True)
        for source in (ROOT / name for name in sources):
            if source.is_dir():
                shutil.copytree(source, root / "app" / target, dirs_exist_ok=True)
            else:
                shutil.copy(source, root / "app" / target)
    image.run_step("packages.sh", UV_NO_CACHE="0")
    image.run_step("install.sh", UV_NO_CACHE="0")
    return image


def form_defaults():
    """What the Hub's form sends when it is left alone."""
    fields = {
        field["key"]: field["input"] for field in json.loads((ROOT / ".runpod/hub.json").read_text())["config"]["env"]
    }
    switches = {
        key: f["trueValue" if f["default"] else "falseValue"] for key, f in fields.items() if f["type"] == "boolean"
    }
    return {key: field.get("default", "") for key, field in fields.items()} | switches
