"""Every loader against a hub on loopback, which notes each request."""

import copy
import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from support import tiny_diffusion, tiny_lvlms, tiny_models
from support.tiny_scorers import save_tiny_bert, save_tiny_sam

COMMIT = "a" * 40
KINDS = ("siglip", "lvlm", "sd", "sam", "bert", "llm")
# The client reads its settings once, on import, so this takes a new process.
SCRIPT = """
import json, sys, threading
from huggingface_hub import constants
from unghost import Explainer, UnghostError
from unghost.models.auxiliary import bert, chat, sam
from unghost.models.lvlm import load_lvlm

def revision(name, **options):
    return Explainer.from_pretrained(name, **options).adapter.revision

def reply(name, **options):
    chat.ChatModel(name, **options).reply("a", opening="", max_tokens=1, seed=0)

LOAD = {"lvlm": load_lvlm, "sam": sam.load_segmenter, "bert": bert.load_bert_scorer, "llm": reply}
results = {}
for step, name, allowed in json.loads(sys.argv[1]):
    constants.HF_HUB_OFFLINE = step.startswith("offline")
    try:
        loaded = LOAD.get(name, revision)(f"someone/{name}", device="cpu", allow_pickle=allowed)
        results[f"{step} {name}"] = loaded if isinstance(loaded, str) else "loaded"
    except UnghostError as error:
        results[f"{step} {name}"] = str(error)
for thread in threading.enumerate():
    if "conversion" in thread.name:
        thread.join()
print(json.dumps(results))
"""


def publish(root, model_folder, siglip):
    shutil.copytree(model_folder, root / "siglip")
    tiny_lvlms.BUILDERS["llava"](root / "lvlm")
    tiny_diffusion.BUILDERS["sd1"](root / "sd")
    for name, save in (("sam", save_tiny_sam), ("bert", save_tiny_bert)):
        (root / name).mkdir()
        save(root / name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / "lvlm")
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(root / "llm")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(root / "llm")
    for file in list(root.rglob("*.safetensors")):
        name = "pytorch_model" if file.stem == "model" else file.stem
        torch.save(load_file(file), file.with_name(f"{name}.bin"))
        file.unlink()

    siglip.model.save_pretrained(root / "sharded", max_shard_size="100KB")
    siglip.processor.save_pretrained(root / "sharded")
    # As timm/ViT-B-16-SigLIP: a tokenizer of transformers, and no config.json.
    siglip.processor.tokenizer.save_pretrained(root / "timm")
    config = tiny_models.timm_config()
    config["text_cfg"] |= {"hf_tokenizer_name": "someone/timm", "vocab_size": 300}
    tiny_models.save_open_clip(config, root / "timm")

    # Neither of these has a config.json at its root.
    shutil.copytree(model_folder, root / "sentence/0_CLIPModel")
    (root / "sentence/modules.json").write_text('[{"path": "0_CLIPModel"}]')
    lora = peft.LoraConfig(target_modules=["v_proj"])
    peft.get_peft_model(copy.deepcopy(siglip.model), lora).save_pretrained(root / "adapter")
    lora.base_model_name_or_path = "someone/sharded"
    lora.save_pretrained(root / "adapter")


@pytest.fixture(scope="module")
def hub(model_folder, tiny, tmp_path_factory):
    root, requests = tmp_path_factory.mktemp("hub"), []
    publish(root, model_folder, tiny("transformers-siglip"))

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append((self.command, self.path))
            repository, _, rest = self.path.removeprefix("/someone/").partition("/resolve/")
            file = root / repository / rest.partition("/")[2]
            found = bool(rest) and file.is_file()
            body = file.read_bytes() if found else b""
            self.send_response(200 if found else 404)
            self.send_header("Content-Length", str(len(body)))
            if found:
                self.send_header("ETag", hashlib.sha256(body).hexdigest())
            if rest and repository not in ("timm", "sharded"):  # those are behind a plain mirror
                self.send_header("X-Error-Code", "" if found else "EntryNotFound")
            if found or (rest and repository not in ("timm", "sharded")):
                self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        do_POST = do_CONNECT = do_HEAD

        def log_message(self, *_):
            pass

    steps = [(step, kind, step == "allowed") for step in ("refused", "allowed") for kind in KINDS]
    steps += [("offline-refused", "siglip", False), ("offline", "siglip", True)]
    for name in ("timm", "sharded", "sentence", "adapter"):
        steps += [("safe", name, False), ("offline", name, False)]
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        environment = {
            key: value
            for key, value in os.environ.items()
            if not key.upper().startswith(("HF_", "DISABLE_")) and "PROXY" not in key.upper()
        }
        environment |= {"HF_ENDPOINT": address, "HF_HOME": str(root / "home")}
        # As its own proxy, the hub also sees whatever is meant for another host.
        environment |= {"ALL_PROXY": address, "NO_PROXY": "127.0.0.1"}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-c", SCRIPT, json.dumps(steps)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    return SimpleNamespace(results=json.loads(done.stdout), requests=requests)


@pytest.mark.parametrize("kind", KINDS)
def test_pickled_weights_load_only_when_allowed(hub, kind):
    assert "pass allow_pickle=True" in hub.results[f"refused {kind}"]
    assert hub.results[f"allowed {kind}"] == (COMMIT if kind in ("siglip", "sd") else "loaded")


def test_nothing_is_asked_but_the_main_branchs_files(hub):
    def is_download(path):
        lists = path.startswith("/api/models/someone/") and "/discussions" not in path
        return (lists and "/commits" not in path) or "/resolve/main/" in path

    assert {method for method, _ in hub.requests} == {"HEAD", "GET"}
    assert [path for _, path in hub.requests if not is_download(path)] == []


def test_offline_the_cache_gives_the_same_answers(hub):
    assert "pass allow_pickle=True" in hub.results["offline-refused siglip"]
    assert hub.results["offline siglip"] == COMMIT


@pytest.mark.parametrize("name", ["timm", "sharded"])
def test_a_mirrors_plain_404_is_no_lost_connection(hub, name):
    assert hub.results[f"safe {name}"] == hub.results[f"offline {name}"] == COMMIT


@pytest.mark.parametrize("name", ["sentence", "adapter"])
def test_offline_a_model_without_a_config_of_its_own_loads_from_the_cache(hub, name):
    assert hub.results[f"safe {name}"] == hub.results[f"offline {name}"] == COMMIT
