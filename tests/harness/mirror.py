"""Stand in for the sites that torchvision downloads its data sets from."""

import contextlib
import functools
import hashlib
import http.server
import pickle
import tarfile
import threading

import numpy as np

from .images import write_idx


@contextlib.contextmanager
def serve_data_sets(tmp_path):
    """A loopback server for tmp_path/mirror, the paths requested, and code that points at it."""
    root, asked = write_idx(tmp_path / "mirror", 64, 8, zipped=True), []
    batch = {"data": np.arange(64 * 3072).astype(np.uint8).reshape(64, -1), "labels": [0, 1] * 32}
    with tarfile.open(root / "cifar.tar.gz", "w:gz") as archive:
        for name, value in (("batch", batch), ("meta", {"label_names": ["cat", "dog"]})):
            (root / name).write_bytes(pickle.dumps(value))
            archive.add(root / name, f"cifar-10-batches-py/{name}")
    md5 = {path.name: hashlib.md5(path.read_bytes()).hexdigest() for path in root.iterdir()}

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            super().do_GET()

    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=root)
    ) as server:
        threading.Thread(target=server.serve_forever).start()
        code = f"""
from torchvision.datasets import CIFAR10, MNIST, FashionMNIST
url, md5 = "http://127.0.0.1:{server.server_port}/", {md5}
for source in (MNIST, FashionMNIST):
    source.mirrors, source.resources = [url], [(name, md5[name]) for name, _ in source.resources]
CIFAR10.url, CIFAR10.tgz_md5 = url + "cifar.tar.gz", md5["cifar.tar.gz"]
CIFAR10.train_list = CIFAR10.test_list = [["batch", md5["batch"]]]
CIFAR10.meta = dict(filename="meta", key="label_names", md5=md5["meta"])
"""
        try:
            yield (
                asked,
                {
                    "patch": {"code": code},
                    "env": {"TORCH_HOME": tmp_path / "cache", "no_proxy": "*"},
                },
            )
        finally:
            server.shutdown()
