"""Records what a container engine is asked, and saves a tiny image in Podman's layout."""

import gzip
import hashlib
import io
import json
import subprocess
import sys
import tarfile
import time
from pathlib import Path


def tar_of(files, **attributes):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            for key, value in (attributes | {"size": len(content)}).items():
                setattr(entry, key, value)
            tar.addfile(entry, io.BytesIO(content))
    return out.getvalue()


def archive_of(name, layers, *, place="{}.tar", pack=bytes, **config):
    digests = [f"sha256:{hashlib.sha256(layer).hexdigest()}" for layer in layers]
    names = [place.format(hashlib.sha256(pack(layer)).hexdigest()) for layer in layers]
    config = {"architecture": "amd64", "os": "linux", "config": {"Entrypoint": ["sh"]}} | config
    config["rootfs"] = {"type": "layers", "diff_ids": digests}
    manifest = [{"Config": "config.json", "RepoTags": name and [name], "Layers": names}]
    documents = {"config.json": config, "manifest.json": manifest}
    files = dict(zip(names, map(pack, layers), strict=True))
    return tar_of(files | {key: json.dumps(value).encode() for key, value in documents.items()})


def read_archive(archive):
    """Give an archive's names, configuration and layers, after checking each hash."""
    with tarfile.open(archive) as tar:
        files = {entry.name: tar.extractfile(entry).read() for entry in tar}
        assert len(files) == len(tar.getnames())
    (manifest,) = json.loads(files["manifest.json"])
    config = json.loads(files[manifest["Config"]])
    layers = [gzip.decompress(files[name]) for name in manifest["Layers"]]
    assert manifest["Config"] == f"{hashlib.sha256(files[manifest['Config']]).hexdigest()}.json"
    digests = [f"sha256:{hashlib.sha256(layer).hexdigest()}" for layer in layers]
    assert config["rootfs"]["diff_ids"] == digests
    assert len(config["history"]) == len(layers)
    return manifest["RepoTags"], config, layers


def entries_of(layer):
    with tarfile.open(fileobj=io.BytesIO(layer)) as tar:
        return list(tar)


def main(path, arguments):
    state = json.loads(path.read_text())
    state["calls"].append(arguments)
    if arguments[-1].startswith("docker-archive:"):
        Path(arguments[-2]).write_text(arguments[-1])
    elif arguments[0] == "build":
        context = Path(arguments[-1])
        state["context"] = [str(p.relative_to(context)) for p in context.rglob("*") if p.is_file()]
        state["mode"] = (context / "mlcubes/requirements.txt").stat().st_mode
    path.write_text(json.dumps(state))
    if arguments[0] == "save":
        built = tar_of(
            {"recipe/name": arguments[2].encode()}, mode=state.get("mode", 0), mtime=time.time()
        )
        layers = [tar_of({"bin/sh": b"base"}), built]
        Path(arguments[1].removeprefix("--output=")).write_bytes(archive_of(arguments[2], layers))
    if "--entrypoint=sh" in arguments:  # The image's programs are those in a folder of its name.
        subprocess.run(["/bin/sh", *arguments[-2:]], env={"PATH": arguments[-3]}, check=True)
    if state["fail_on"] and all(word in " ".join(arguments) for word in state["fail_on"]):
        sys.exit("no space left on device")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
