"""The real Dockerfile, built by buildah on a stand-in for vLLM's image, and run by bubblewrap.

The stand-in has the base image's layout and its two users. It borrows this machine's programs and vLLM, read-only.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.cuda import null_gpu
from tests.cuda.conftest import ENGINE
from tests.support import ROOT
from tests.support.processes import run

OTHER_USER = "2000"
_OF_THE_HOST = [f"/usr/{name}" for name in ("bin", "sbin", "lib", "lib64", "libexec", "include", "share")]
_OF_THE_HOST += ["/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl"]
_FOR_THE_PACKAGE_INDEX = ("UV_DEFAULT_INDEX", "SSL_CERT_FILE")


def borrowed_paths():
    python_prefix = ENGINE.resolve().parents[1]
    paths = [*_OF_THE_HOST, ENGINE.parents[1].resolve(), *{python_prefix} - {Path("/usr")}]
    return [str(path) for path in paths if Path(path).exists()]


def lay_out_the_base(root):
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    for name in ("etc", "root", "home/vllm", "tmp", "usr/local/bin", "vllm-workspace"):
        (root / name).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    os.chown(root / "home/vllm", int(OTHER_USER), 0)
    (root / "etc/passwd").write_text(f"root:x:0:0::/root:/bin/bash\nvllm:x:{OTHER_USER}:0::/home/vllm:/bin/bash\n")
    (root / "etc/group").write_text("root:x:0:\n")
    shutil.copy(find_uv_bin(), root / "usr/local/bin")

    run("uv", "venv", "--python", ENGINE.resolve(), root / "opt/base")
    (packages,) = ENGINE.parents[1].resolve().glob("lib/*/site-packages")
    (own_packages,) = root.glob("opt/base/lib/*/site-packages")
    (own_packages / "engine.pth").write_text(f"import site; site.addsitedir('{packages}')")


class BuiltImage:
    def __init__(self, folder):
        self._buildah = ["buildah", f"--root={folder}/root", f"--runroot={folder}/run", "--storage-driver=vfs"]
        self._commit_the_base()
        arguments = ["--isolation=chroot", "--pull-never", "--from=base", "--tag=worker"]
        arguments += ["--build-arg=KERNEL_BUILD_SECONDS=30"]
        arguments += [f"--volume={path}:{path}:ro" for path in borrowed_paths()]
        self.build_log = self._call("build", *arguments, ROOT)

        self.root = Path(self._call("mount", self._call("from", "worker")))
        self._config = json.loads(self._call("inspect", "worker"))["OCIv1"]["config"]

    def _call(self, *arguments):
        return run(*self._buildah, *arguments).strip()

    def _commit_the_base(self):
        container = self._call("from", "scratch")
        root = Path(self._call("mount", container))
        lay_out_the_base(root)
        env = ["PATH=/opt/base/bin:/usr/local/bin:/usr/bin:/usr/sbin"]
        env += [f"{name}={os.environ[name]}" for name in _FOR_THE_PACKAGE_INDEX if name in os.environ]
        self._call("config", *(f"--env={pair}" for pair in env), container)
        self._call("commit", container, "base")

    def command(self, *, shared, is_read_only=False, user="0"):
        """Runs the entry point as PID 1, on this machine's loopback. `shared` is a folder that both sides see."""
        command = ["bwrap", "--unshare-pid", "--as-pid-1", "--die-with-parent"]
        command += ["--bind", self.root, "/", "--proc", "/proc", "--dev", "/dev", "--ro-bind", "/sys", "/sys"]
        command += ["--perms", "1777", "--tmpfs", "/dev/shm"]
        if not is_read_only:
            command += ["--perms", "1777", "--tmpfs", "/tmp"]
        for path in borrowed_paths():
            command += ["--dir", Path(path).parent, "--ro-bind", path, path]
        command += ["--bind", shared, "/shared", "--chdir", self._config["WorkingDir"]]
        if is_read_only:
            command += ["--remount-ro", "/"]
        return [*command, "setpriv", f"--reuid={user}", "--clear-groups", *self._config["Entrypoint"]]

    @property
    def env(self):
        of_the_image = dict(pair.split("=", 1) for pair in self._config["Env"])
        return of_the_image | {"HOME": "/root", "TMPDIR": "/tmp", "XDG_CACHE_HOME": "", "PYTHONPATH": ""}


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("buildah")
    yield BuiltImage(folder)
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def shared(tmp_path_factory, varied):
    folder = tmp_path_factory.mktemp("shared")
    shutil.copytree(varied["MODEL_NAME"], folder / "model")
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)
    return folder


@pytest.fixture(scope="session")
def on_gpu(image, shared, varied):
    """The container's variables, with a small model and a null 4090."""
    stubs = {name: value.replace(str(shared), "/shared") for name, value in null_gpu.build(ENGINE, shared).items()}
    return image.env | varied | stubs | {"MODEL_NAME": "/shared/model"}
