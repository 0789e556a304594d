"""For .ci/install-checks: `uses.py NAME WORK` does real work with what is installed."""

import http.client
import io
import json
import os
import re
import shutil
import sys
import threading
from contextlib import closing, redirect_stderr, redirect_stdout
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import unghost
from unghost.cli import main

WORK = Path(sys.argv[2])
SAMPLES = WORK / "samples"
IMAGES = SAMPLES / "coco/images"
PHOTO = IMAGES / "0000.png"
SIGLIP = ("--model", SAMPLES / "siglip")
LLAVA = ("--model", SAMPLES / "lvlm/llava")
PROMPTS = ("-p", "cat", "-p", "dog")


def command(*arguments: object, statuses: tuple[int, ...] = (0,)) -> tuple[str, str]:
    print("$ unghost", *arguments, flush=True)
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        found = main([str(argument) for argument in arguments])
    print(err.getvalue(), end="")
    assert found in statuses, f"exit status {found}"
    return out.getvalue(), err.getvalue()


def result(*arguments: object) -> Any:
    return json.loads(command(*arguments, "--json")[0])


def explain(*flags: object) -> None:
    (summary,) = result("explain", PHOTO, *PROMPTS, *flags)
    assert [each["prompt"] for each in summary["prompts"]] == ["cat", "dog"]
    assert Path(summary["files"]["figure"]).read_bytes().startswith(b"\x89PNG")


def needs(extra: str, *arguments: object) -> None:
    (line,) = command(*arguments, statuses=(2,))[1].splitlines()
    assert f'pip install ".[{extra}]"' in line


def demo() -> None:
    from unghost import _native

    (summary,) = json.loads(Path("demo.json").read_text())
    presence = {each["prompt"]: each["presence"] for each in summary["prompts"]}
    assert presence["dog"] < 0.5 < presence["helmet"], presence
    assert summary["settings"]["osp"]["backend"] != "torch"
    assert (_native.CUDA_VERSION is None) == (shutil.which("nvcc") is None)


def study_answers() -> Path:
    """Build a study, and answer as three people who differ only in their trust."""
    command("study", "build", SAMPLES / "coco", *SIGLIP)
    assert "<script" in Path("unghost-study/user-study.html").read_text()
    key = json.loads(Path("unghost-study/user-study-key.json").read_text())
    header = {"format": "unghost-user-study-answers", "format_version": 1, "study": key["study"]}
    (folder := Path("answers")).mkdir()
    for number, entries in enumerate(key["lists"][:3], 1):
        answers = []
        for entry in entries:
            shown = key["maps"][entry // 2]
            trust = 1 + number * (shown["arm"] == "osp")
            ratings = {"confidence": 3, "trust": trust, "seconds": 1}
            answers.append({"map": entry // 2, "choice": shown["prompt"], **ratings})
        content = header | {"participant": number, "answers": answers}
        (folder / f"{number}.json").write_text(json.dumps(content))
    return folder


def commands() -> None:
    for arguments in [(), ("explain",), ("concepts", "discover")]:
        assert "Usage" in command(*arguments, "--help")[0]
    explain(*SIGLIP)
    assert len(result("segment", PHOTO, *PROMPTS, *SIGLIP)[0]["prompts"]) == 2
    assert result("compare", PHOTO, *PROMPTS, *SIGLIP)[0]["first"] == "cat"
    assert result("run", IMAGES, *PROMPTS, *SIGLIP, "--out", "run")["rows"] == 8
    assert result("export", "run", "--overlays")["images"] == 4
    assert result("report", "run", "run")["totals"]["flipped"] == 0
    result("evaluate", SAMPLES / "coco", *SIGLIP, "--out", "evaluation")
    assert result("chat", PHOTO, "--answer", "A dog.", *LLAVA)["phrases"][0]["text"] == "dog"
    Path("said.csv").write_text(f"image,caption\n{PHOTO},A dog and a cat.\n")
    audit = result("audit", "said.csv", "--answer-column", "caption", *LLAVA, "--out", "audit")
    assert audit["rows"] == 2
    for folder in ("run", "evaluation", "audit"):
        assert "<script" in Path(command("report", folder)[0].strip()).read_text()

    needs("open-clip", "explain", PHOTO, *PROMPTS, "--model", SAMPLES / "open-clip")
    needs("peft", "explain", PHOTO, *PROMPTS, "--model", SAMPLES / "peft")
    needs("diffusion", "explain", PHOTO, *PROMPTS, "--model", SAMPLES / "diffusion")
    needs("imagenet-seg", "evaluate", SAMPLES / "imagenet-seg", *SIGLIP)
    needs("wordnet", "dictionary", *PROMPTS, "--strategy", "wordnet")
    needs("wordnet", "explain", PHOTO, "-p", "n02084071", *SIGLIP)
    needs("llm", "dictionary", *PROMPTS, "--strategy", "llm", "--url", "unused", "--model", "m")
    needs("study", "study", "analyse", study_answers())
    needs("app", "app", "--port", 0, *SIGLIP)
    needs("ray", "run", IMAGES, *PROMPTS, *SIGLIP, "--ray", "local")
    needs("ray", "evaluate", SAMPLES / "coco", *SIGLIP, "--ray", "local")
    discover = ("concepts", "discover", IMAGES, "-c", "cat")
    needs("ray", *discover, *LLAVA, "--ray", "local")
    for folder in (SAMPLES / "lvlm").iterdir():
        if folder.name not in ("llava", "smolvlm"):
            needs("lvlm", *discover, "--model", folder)
    needs("sam", *discover, *LLAVA, "--crops", "sam", "--sam", SAMPLES / "sam/vit_b.safetensors")

    discover_in("llava")


def base() -> None:
    commands()
    discover_in("smolvlm")  # not for `oldest`: before 5.18, transformers needs torchvision for it


def open_clip() -> None:
    explain("--model", SAMPLES / "open-clip")


def peft() -> None:
    explain("--model", SAMPLES / "peft")


def diffusion() -> None:
    explain("--model", SAMPLES / "diffusion")


def imagenet_seg() -> None:
    assert "miou" in command("evaluate", SAMPLES / "imagenet-seg", *SIGLIP, "--json")[0]


def discover_in(family: str) -> None:
    """Random weights may find no concept, but only after they have seen each crop and answered."""
    flags = ("-c", "cat", "--crops-per-image", 1, "--model", SAMPLES / "lvlm" / family)
    errors = command("concepts", "discover", IMAGES, *flags, "--out", family, statuses=(0, 2))[1]
    assert Path(family, "atlas.html").exists() or "No concept was found" in errors


def lvlm() -> None:
    from timm.models import mobilenetv5, register_model

    @register_model
    def mobilenetv5_two_blocks(**options: Any) -> Any:  # the small Gemma names this tower
        blocks = mobilenetv5.decode_arch_def([["er_r1_k3_s2_e1_c8"]] * 2)
        options |= {"block_args": blocks, "msfa_output_resolution": 2}
        return mobilenetv5.mobilenetv5_300m_enc(**options)

    for folder in sorted((SAMPLES / "lvlm").iterdir()):
        discover_in(folder.name)


def sam() -> None:
    import torch
    from PIL import Image
    from safetensors.torch import save_file
    from segment_anything import sam_model_registry

    from unghost.models.auxiliary.sam import load_segmenter

    torch.manual_seed(0)
    model = sam_model_registry["vit_b"]().requires_grad_(False)
    # Random masks are kept only if they are sharp and confident.
    for head in model.mask_decoder.output_hypernetworks_mlps:
        head.layers[-1].weight.mul_(1e4)
    model.mask_decoder.iou_prediction_head.layers[-1].bias.fill_(1)
    save_file(model.state_dict(), "vit_b.safetensors")
    masks = load_segmenter("vit_b.safetensors").masks(Image.open(PHOTO), 2)
    assert masks[0].shape == (36, 48)


def wordnet() -> None:
    os.environ["WNSEARCHDIR"] = str(SAMPLES / "wordnet/dict")
    command("dictionary", "-p", "mirror carp", "--strategy", "wordnet")
    assert "fish" in unghost.dictionary.load("dictionary.json")["mirror carp"]


def llm() -> None:
    words = [f"word {n}" for n in range(40)]
    groups = {"confusers": words[:15], "context": words[15:30], "hierarchy": words[30:]}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            reply = {"choices": [{"message": {"content": json.dumps(groups)}}]}
            self.wfile.write(json.dumps(reply).encode())

    os.environ["UNGHOST_CACHE_DIR"] = "llm-cache"  # so that no other check's answer is found
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        command("dictionary", "-p", "cat", "--strategy", "llm", "--url", url, "--model", "m")
        server.shutdown()
    assert list(unghost.dictionary.load("dictionary.json")["cat"]) == words


def ray() -> None:
    assert result("run", IMAGES, *PROMPTS, *SIGLIP, "--ray", "local")["rows"] == 8


def app() -> None:
    """Ask the server what a browser asks it as the page loads."""
    from unghost.app.server import serving

    def fetch(path: str, body: bytes | None = None) -> str:
        with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=300)) as server:
            server.request("GET" if body is None else "POST", path, body)
            reply = server.getresponse()
            assert reply.status == 200, (path, reply.status)
            return reply.read().decode()

    load = partial(unghost.Explainer.from_pretrained, SIGLIP[1])
    with serving(load, unghost.ChatExplainer.from_pretrained, "unused", port=0) as url:
        assert "ug-card" in fetch("/style.css")
        edition = re.findall(r'data-edition="(\w+)"', fetch("/"))[0]
        ticket = json.loads(fetch("/photo", PHOTO.read_bytes()))["ticket"]
        asked = f"edition={edition}&ticket={ticket}&prompts=cat&method=cam&scale=raw&max_atoms=2"
        shown = fetch("/explain/results", f"{asked}&automatic=on".encode())
        assert "ug-panel" in shown, shown[:1000]


def study() -> None:
    tests = result("study", "analyse", study_answers())["anova"]
    (trust,) = (t for t in tests if (t["measure"], t["unit"]) == ("trust", "participant"))
    assert round(trust["F"], 6) == 12  # gains of 1, 2 and 3: t is 2 / (1 / sqrt(3))


def bench() -> None:
    """Each peer gives an answer. Nothing is timed."""
    sys.path.insert(0, str(WORK / "checkout/bench"))
    import torch

    import omp
    import semi_nmf

    targets, atoms = omp.coherent(4, 50, 32)
    omp.check(unghost.ops.omp(targets, atoms, max_atoms=3), targets, atoms)
    assert omp.import_spams().omp(targets.numpy().T, atoms.numpy().T, L=3, eps=0.0).nnz == 12
    codes = torch.rand(50, 2)
    bag = codes @ targets[:2]
    fit = semi_nmf.import_overcomplete()(bag, codes, targets[:2], max_iter=2, tol=0)
    torch.testing.assert_close(fit[0] @ fit[1], bag, atol=1e-2, rtol=0)


if __name__ == "__main__":
    assert Path(unghost.__file__).is_relative_to(sys.prefix), unghost.__file__
    globals()[sys.argv[1].replace("-", "_")]()
