"""A private model's weights reach the upload folder only inside an encrypted image."""

import re
import shutil
import subprocess

import pytest

from segrely.app import benchmark
from segrely.app.benchmark import rehearsing
from segrely.app.benchmark.archives import name_in
from segrely.app.benchmark.kit import open_kit
from segrely.core.errors import InputError
from tests.app.benchmark.stand_in_engine import read_archive
from tests.helpers import DEMO_ENSEMBLE, file_bytes, hosting

CHECKPOINT = next(DEMO_ENSEMBLE.glob("seed1/**/*.pth"))


def decrypted(kit, tmp_path, pattern="*.tar.gpg"):
    """With the arguments of MedPerf's client, and nothing of ours."""
    (image,), (key,) = kit.glob(f"upload/{pattern}"), kit.glob("keys/*")
    command = ["gpg", f"--homedir={tmp_path}", "--no-autostart", "--batch", "--decrypt"]
    command += ["--output", tmp_path / image.stem, "--passphrase-file", key, image]
    subprocess.run(command, check=True, capture_output=True)
    return tmp_path / image.stem


def test_the_weights_are_only_in_the_encrypted_image(build, podman, tmp_path):
    build()
    (tmp_path / "my kit/upload/.weights.tar.gz.partial").write_text("of a killed build")
    kit = build(private=True)
    names = sorted(path.name.partition("-0.")[0] for path in (kit / "upload").iterdir())
    assert names == ["demo.tar.gz", "segrely-metrics", "segrely-model", "segrely-prep"]
    weights = CHECKPOINT.read_bytes()
    layers = [layer for path in kit.glob("[!.]*/*.tar") for layer in read_archive(path)[2]]
    assert not any(weights[:4000] in content for content in (*file_bytes(kit).values(), *layers))
    with pytest.raises(InputError, match="no whole Docker archive"):
        name_in(next(kit.glob("upload/*.gpg")))
    assert not any(name.endswith(".pth") for name in podman["context"])
    assert weights in read_archive(plain := decrypted(kit, tmp_path))[2][-1]
    assert name_in(plain).startswith("localhost/segrely-private:")
    (key,) = kit.glob("keys/*")
    assert (key.stat().st_mode & 0o777, len(bytes.fromhex(key.read_text()))) == (0o600, 32)


def test_building_again_keeps_the_file_and_new_weights_get_a_new_key(build, podman):
    first = file_bytes(build(private=True))
    assert file_bytes(build(private=True)) == first
    kit = build(private=True, models=[DEMO_ENSEMBLE / "seed1", DEMO_ENSEMBLE / "seed2"])
    assert len(podman.calls("build")) == 3
    assert len([*kit.glob("upload/*.gpg")]) == 2
    assert sum(name.endswith(".gpg") for name in open_kit(kit).hashes) == 1
    keys = file_bytes(kit / "keys")
    assert len({*keys.values()}) == 2
    irreplaceable = [name for name in first if re.match(r"keys/|upload/.*gpg", name)]
    assert [(kit / name).read_bytes() == first[name] for name in irreplaceable] == [True, True]


def test_without_its_key_a_kit_neither_turns_public_nor_loses_its_image(build, tmp_path):
    kit = build(private=True)
    shutil.move(kit / "keys", tmp_path / "safe")
    before = file_bytes(kit)
    with pytest.raises(InputError, match="key is missing"):
        benchmark.rehearse(kit, engine="podman")
    with pytest.raises(InputError, match="Put it back"):
        build(private=True)
    assert file_bytes(kit) == before
    next(kit.glob("upload/*.gpg")).unlink()
    with pytest.raises(InputError, match="Give --private"):
        build()
    assert name_in(decrypted(build(private=True), tmp_path))


def test_readable_weights_never_join_a_private_kit(build):
    kit = build(private=True)
    (left := kit / ".weights.scratch-killed").mkdir()
    (left / "model.tar").write_text("of a killed build")
    assert not any(build(private=True).glob(".weights*"))
    with pytest.raises(InputError, match="--challenge"):
        build(private=True, challenge=True)
    (kit / "upload/weights.tar.gz").write_text("copied by hand")
    with pytest.raises(InputError, match="would be uploaded"):
        build(private=True)


def test_a_private_sif_file_is_made_outside_the_upload(build, apptainer, tmp_path):
    kit = build(private=True, sif=True)
    assert [path.suffix for path in kit.glob("upload/*model*")] == [".gpg"] * 2
    assert "/.weights.scratch-" in decrypted(kit, tmp_path, "*.sif.gpg").read_text()
    assert not any(kit.glob(".weights*"))


def test_a_rehearsal_mounts_no_weights_and_removes_the_image(build, podman, cohort, monkeypatch):
    monkeypatch.setattr(rehearsing, "_require_sendable", lambda path: None)
    podman.set(fail_on=["run", "infer"])
    with pytest.raises(InputError, match="the task infer"):
        benchmark.rehearse(build(private=True), data=cohort, engine="podman")
    run, removal = podman["calls"][-2:]
    assert run[-1] == "--additional_files=/model"
    assert not any("/io/additional_files" in word for word in run)
    assert removal == ["rmi", "--force", run[run.index("infer") - 1]]


def test_it_is_registered_with_its_key_and_no_link_to_weights(build, medperf, cli):
    kit = build(private=True)
    with hosting(kit.parent) as url, pytest.raises(InputError, match="download the model's key"):
        benchmark.register(kit, name="Closed", url=f"{url}/my%20kit/upload", yes=True)
    assert not medperf.calls("submit")
    with hosting(kit / "upload") as url:
        for _ in range(2):
            code, _, err = cli("benchmark", "register", kit, "--name=Closed", f"--url={url}", "-y")
            assert code == 0
    assert "medperf model grant_access -b 1 -m 1" in err
    _, _, model, submitted = medperf.calls("submit")
    assert f"--decryption-key={next(kit.glob('keys/*'))}" in model
    assert not any("additional" in word for word in model)
    assert "--skip-compatibility-tests" in submitted
    config = medperf["records"]["model"][0]["container"]["container_config"]
    assert config["container_type"] == "EncryptedDockerArchive"
    assert "additional_files" not in config["tasks"]["infer"]["input_volumes"]
