"""The installed package, as a user would call it. It writes in the current folder."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import unittest
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import tilegrad

CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Tiles!"}]
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def command(arguments):
    return subprocess.run(["tilegrad", *arguments.split()], check=False, capture_output=True, text=True)


class Package(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        Path("text.txt").write_text("Radeons read their fragments along the terms. " * 40)
        tilegrad.finetune("tiny", Path("text.txt"), out="base", steps=2, context=32, device="cpu")

    def test_it_needs_no_pytorch_and_lists_the_commands_devices(self):
        self.assertIsNone(find_spec("torch"))
        self.assertEqual(tilegrad.devices(), list(map(json.loads, command("devices --json").stdout.splitlines())))
        self.assertEqual(command("--version").stdout.split(), ["tilegrad", tilegrad.__version__])

    def test_a_gguf_file_learns_from_dicts_and_chats(self):
        tilegrad.export("HuggingFaceTB/SmolLM2-135M-Instruct", "model.gguf", quantize="q8_0")
        chats, steps, flags = ({"messages": CHAT} for _ in range(2)), [], {"device": "cpu"}
        settings = {"lora": 4, "lora_targets": ["up_proj", "v_proj"], "steps": 15, "lr": 3e-3, "validation": 0}
        run = tilegrad.finetune("model.gguf", data=chats, out="adapters", on_step=steps.append, **settings, **flags)
        self.assertEqual((run["step"], steps[-1]["step"], run["out"]), (15, 15, "adapters"))
        self.assertLess(tilegrad.evaluate("model.gguf", [{"messages": CHAT}], adapter="adapters", **flags)["loss"], 0.5)
        model = tilegrad.LanguageModel("model.gguf", adapter="adapters", **flags)
        unfinished = model.generate("One, two,", tokens=500)
        next(unfinished)
        self.assertEqual("".join(model.chat(CHAT[:1], temperature=0)), "Tiles!")
        with self.assertRaisesRegex(tilegrad.Error, "role"):
            list(model.chat([{"content": "hi"}]))

    def test_embeddings_are_the_commands(self):
        texts = ["A cat sits.", "A kitten is sitting.", "Markets fell."]
        vectors = tilegrad.embed(EMBEDDER, iter(texts))
        self.assertEqual((vectors.shape, vectors.dtype), ((3, 384), np.float32))
        self.assertGreater(vectors[0] @ vectors[1], vectors[0] @ vectors[2] + 0.3)
        Path("lines.txt").write_text("\n".join(texts))
        command(f"embed --model {EMBEDDER} --data lines.txt --out vectors.npy --device cpu")
        np.testing.assert_allclose(vectors, np.load("vectors.npy"), atol=1e-4)

    def test_a_trained_model_predicts(self):
        run = tilegrad.train(out="digits", epochs=10, device="cpu")
        self.assertAlmostEqual(tilegrad.predict("digits", device="cpu")["accuracy"], run["epochs"][-1]["test_accuracy"])

    def test_errors_have_the_commands_messages(self):
        with self.assertRaises(tilegrad.Error) as caught:
            tilegrad.evaluate("base", "absent.txt")
        self.assertEqual(f"error: {caught.exception}\n", command("evaluate --model base --data absent.txt").stderr)
        with self.assertRaisesRegex(tilegrad.Error, "--no-such"):
            tilegrad.train(no_such=1)

    def test_ctrl_c_from_another_thread_saves_and_raises(self):
        stepped = threading.Event()
        # The thread runs only if the job has let go of the GIL.
        threading.Thread(target=lambda: (stepped.wait(), time.sleep(0.1), os.kill(os.getpid(), signal.SIGINT))).start()
        job = {"out": "stopped", "device": "cpu", "context": 32}
        with self.assertRaises(KeyboardInterrupt):
            tilegrad.finetune("base", "text.txt", steps=10**6, on_step=lambda _: stepped.set(), **job)
        self.assertGreater(tilegrad.finetune("base", "text.txt", steps=1, resume=True, **job)["step"], 1)

    def test_ctrl_c_saves_the_command_too(self):
        arguments = "tilegrad train --out halted --epochs 1000000 --device cpu --json".split()
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            self.assertIn("and saved", process.communicate()[1])
        self.assertEqual(process.returncode, 130)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    unittest.main(argv=sys.argv[:1], buffer=True)
