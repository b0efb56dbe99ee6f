"""The installed package, as a user would call it. It writes in the current folder."""

import contextlib
import inspect
import io
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import unittest
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import datasets
import numpy as np
import pandas as pd
import tilegrad

CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Tiles!"}]
CHATTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
        tilegrad.export(CHATTER, "model.gguf", quantize="q8_0")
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

    def test_chat_takes_tools_and_keeps_its_cache_and_its_draws(self):
        tilegrad.finetune("tiny", "text.txt", out="tools", steps=1, context=128, device="cpu")
        template = "{% for tool in tools or [] %}{{ tool.name }}{% endfor %}{% for m in messages %}{{ m.content }}{% endfor %}"
        Path("tools/chat_template.jinja").write_text(template)
        model = tilegrad.LanguageModel("tools", device="cpu")
        first = model.chat(CHAT[:1], tools=[{"name": "weather"}], tokens=20)
        text = "".join(first)
        self.assertEqual((first.prompt_tokens, first.cached_tokens), (len("weatherhi"), 0))
        again = model.chat(CHAT[:1], tools=[{"name": "weather"}], tokens=20)
        self.assertEqual(again.cached_tokens, len("weatherh"))
        self.assertNotEqual("".join(again), text)
        self.assertEqual("".join(model.chat(CHAT[:1], tools=[{"name": "weather"}], tokens=20, seed=0)), text)

    def test_examples_in_memory_are_those_of_a_file(self):
        rows = [{"prompt": f"{a}+1=", "completion": str(a + 1)} for a in range(9)] + [{"text": "no sum"}]
        Path("sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        expected = tilegrad.evaluate("base", "sums.jsonl", device="cpu")
        frame = pd.DataFrame(rows)
        for data in [rows, iter(rows), frame, frame.convert_dtypes(), datasets.Dataset.from_pandas(frame)]:
            self.assertEqual(tilegrad.evaluate("base", data, device="cpu"), expected)
        with self.assertRaisesRegex(tilegrad.InputError, "<data>: example 2: "):
            tilegrad.evaluate("base", [rows[0], {"question": "?"}], device="cpu")
        with self.assertRaisesRegex(TypeError, "one split"):
            tilegrad.evaluate("base", datasets.DatasetDict(train=datasets.Dataset.from_pandas(frame)))

        job = {"validation": frame[:2], "device": "cpu", "schedule": "constant"}
        tilegrad.finetune("base", frame, out="whole", epochs=2, **job)
        tilegrad.finetune("base", frame, out="parts", epochs=1, **job)
        tilegrad.finetune("base", rows, out="parts", epochs=2, resume=True, **job)
        self.assertEqual(*(Path(run, "checkpoint.safetensors").read_bytes() for run in ["whole", "parts"]))

    def test_arrow_does_not_pad_a_tool_call_with_the_others_arguments(self):
        tilegrad.finetune("tiny", "text.txt", out="calls", steps=1, context=128, device="cpu")
        template = "{% for m in messages %}{{ m.content or m.tool_calls[0].function | tojson }}{% endfor %}"
        Path("calls/chat_template.jinja").write_text(template)
        calls = [[{"function": {"name": "f", "arguments": given}}] for given in [{"city": "Rome"}, {"ticker": "X"}]]
        chats = [{"messages": [CHAT[0], {"role": "assistant", "content": None, "tool_calls": call}]} for call in calls]
        expected = tilegrad.evaluate("calls", chats, device="cpu")
        dataset = datasets.Dataset.from_list(chats)
        for data in [dataset, dataset.with_format("pandas"), dataset.to_pandas(), dataset.data.table]:
            self.assertEqual(tilegrad.evaluate("calls", data, device="cpu"), expected)
        with self.assertRaisesRegex(TypeError, "tools must be a list of dicts"):
            tilegrad.LanguageModel("calls", device="cpu").chat(CHAT[:1], tools={"name": "f"})

    def test_a_list_of_prompts_gets_the_answers_that_each_gets_alone(self):
        model = tilegrad.LanguageModel("base", device="cpu")
        prompts = ["Once", "To be or"]
        alone = ["".join(model.generate(prompt, tokens=5, seed=1)) for prompt in prompts]
        for given in [prompts, iter(prompts), [{"prompt": text} for text in prompts], pd.DataFrame({"prompt": prompts})]:
            self.assertEqual(model.generate(given, tokens=5, seed=1), alone)
        self.assertEqual(model.generate([]), [])
        with self.assertRaisesRegex(tilegrad.InputError, "example 2: "):
            model.generate(["Once", {"question": "?"}])

    def test_a_table_may_have_class_labels_and_intervals(self):
        frame = pd.DataFrame({"x": np.arange(40) / 40, "y": [0, 1] * 20})
        dataset = datasets.Dataset.from_pandas(frame).cast_column("y", datasets.ClassLabel(names=["no", "yes"]))
        tilegrad.train(dataset, target="y", out="named", epochs=1, device="cpu")
        frame = frame[["x"]].assign(band=pd.cut(frame["x"], 3))
        predictions = tilegrad.predict("named", frame, device="cpu")["predictions"]
        self.assertLessEqual(set(predictions), {"no", "yes"})
        with self.assertRaisesRegex(TypeError, "data: example 1: 'raw' holds a value of type bytes"):
            tilegrad.predict("named", frame.assign(raw=b"1"), device="cpu")

    def test_a_frame_trains_and_predicts_as_its_csv_does(self):
        frame = pd.DataFrame({"size": np.arange(60) % 7 + 0.125, "kind": ["a", "b", None] * 20})
        frame["sold"] = pd.date_range("2024-01-01", periods=60)
        frame["price"] = frame["size"] * 3.5 + np.arange(60) % 11
        frame.loc[3, "size"] = np.nan
        frame.to_csv("houses.csv", index=False)
        for data, out in [(frame, "frame"), ("houses.csv", "file")]:
            tilegrad.train(data, target="price", out=out, epochs=2, device="cpu")
        found = tilegrad.predict("frame", frame, device="cpu")
        self.assertEqual(found, tilegrad.predict("file", ["houses.csv"], device="cpu"))
        self.assertEqual(len(found["predictions"]), 60)

    def test_every_flag_is_a_documented_keyword(self):
        for function in [tilegrad.finetune, tilegrad.train, tilegrad.predict, tilegrad.evaluate, tilegrad.export]:
            flags = re.findall(r"^ +--([a-z-]+)", command(f"{function.__name__} -h").stdout, re.MULTILINE)
            keywords = inspect.signature(function).parameters
            self.assertEqual({flag.replace("-", "_") for flag in flags}, set(keywords) - {"on_step", "progress"})
            self.assertTrue(all(f" {name}: " in function.__doc__ for name in keywords))

    def test_false_is_a_choice_and_not_an_omission(self):
        job = {"lora": 2, "dry_run": "nvidia", "memory_budget": "1MiB", "context": 32}
        self.assertTrue(tilegrad.finetune("base", **job)["recompute"])
        self.assertFalse(tilegrad.finetune("base", recompute=False, **job)["recompute"])
        with self.assertRaisesRegex(TypeError, "nonsense"):
            tilegrad.train(nonsense=False)

    def test_the_type_checker_knows_keywords_and_results(self):
        Path("right.py").write_text(
            "import tilegrad\n"
            "step: int = tilegrad.finetune('m', [{'text': 'a'}], epochs=3, quantize='q4_k', out='o')['step']\n"
            "fits: bool = tilegrad.finetune('m', dry_run='nvidia')['fits']\n"
            "text: str = ''.join(tilegrad.LanguageModel('m').chat([{'role': 'user', 'content': 'a'}], top_k=3))\n"
        )
        Path("wrong.py").write_text(
            "import tilegrad\ntilegrad.train(epohcs=3)\ntilegrad.train(keep='first')\ntilegrad.train()['steps']\n"
        )
        check = [sys.executable, "-m", "mypy", "--strict", "right.py", "wrong.py"]
        found = subprocess.run(check, check=False, capture_output=True, text=True).stdout
        self.assertEqual(re.findall(r"^(\S+:\d+): error", found, re.MULTILINE), [f"wrong.py:{line}" for line in [2, 3, 4]])

    def test_errors_have_classes_and_name_keywords(self):
        with self.assertRaises(tilegrad.FileError) as caught:
            tilegrad.evaluate("base", "absent.txt")
        self.assertEqual(f"error: {caught.exception}\n", command("evaluate --model base --data absent.txt").stderr)
        with self.assertRaisesRegex(tilegrad.InputError, "^`lora_dropout`, `lora_alpha` and `lora_targets` are for `lora`$"):
            tilegrad.finetune("base", "text.txt", lora_alpha=4, out="never", device="cpu")
        with self.assertRaisesRegex(tilegrad.InputError, "`lr`"):
            tilegrad.train(lr=float("nan"))
        with self.assertRaisesRegex(tilegrad.OutOfMemoryError, 'memory_budget="'):
            tilegrad.finetune("base", "text.txt", out="never", device="cpu", memory_budget=10**5)
        with self.assertRaises(tilegrad.DeviceError):
            tilegrad.train(device="no such GPU")

    def test_progress_goes_where_a_notebook_shows_it(self):
        for modules, is_shown in [({"ipykernel": mock.Mock()}, True), ({}, False)]:
            with mock.patch.dict(sys.modules, modules), contextlib.redirect_stderr(io.StringIO()) as shown:
                tilegrad.train(epochs=2, device="cpu")
            self.assertIn("examples: 1797 read", shown.getvalue())
            self.assertEqual("\repoch 2/2 [" in shown.getvalue(), is_shown)

    def test_ctrl_c_ends_an_export_and_leaves_no_file(self):
        def interrupt_once_it_writes():
            while not list(Path().glob("cut.gguf*")):
                time.sleep(0.005)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt_once_it_writes, daemon=True).start()
        with self.assertRaises(KeyboardInterrupt):
            tilegrad.export(CHATTER, "cut.gguf", quantize="q4_k")
        self.assertEqual(list(Path().glob("cut.gguf*")), [])

    def test_an_exception_from_on_step_saves_at_that_step(self):
        def stop(step):
            raise LookupError(step["step"]) from ZeroDivisionError()

        with self.assertRaises(LookupError) as caught:
            tilegrad.train(out="raised", epochs=10**6, device="cpu", on_step=stop)
        self.assertIsInstance(caught.exception.__cause__, ZeroDivisionError)
        self.assertEqual(tilegrad.train(out="raised", steps=1, resume=True, device="cpu")["step"], caught.exception.args[0])

    def test_ctrl_c_from_another_thread_saves_and_raises(self):
        stepped = threading.Event()
        # The thread runs only if the job has let go of the GIL.
        threading.Thread(target=lambda: (stepped.wait(), time.sleep(0.1), os.kill(os.getpid(), signal.SIGINT))).start()
        job = {"out": "stopped", "device": "cpu", "context": 32}
        with self.assertRaises(KeyboardInterrupt):
            tilegrad.finetune("base", "text.txt", steps=10**6, on_step=lambda _: stepped.set(), **job)
        self.assertGreater(tilegrad.finetune("base", "text.txt", steps=1, resume=True, **job)["step"], 1)

    def test_a_function_with_the_signature_of_trl_is_a_reward(self):
        seen = []

        def length(prompts, completions, completion_ids, level, **_):
            seen.append((prompts, completions, completion_ids, level))
            return [len(text) for text in completions]

        def broken(completions):
            raise KeyError("level")

        rows = [{"question": "Rad", "level": 3, "answer": "eons"}] * 2
        settings = {"columns": {"prompt": "question"}, "tokens": 4, "device": "cpu"}
        training = {"samples": 2, "validation": 0, "lora": 1, "out": "rewarded", "overwrite": True} | settings
        run = tilegrad.finetune("base", rows, reward=["exact", length], **training)
        [(prompts, completions, ids, levels)] = seen
        self.assertEqual((prompts, levels, [len(row) for row in ids]), (["Rad"] * 4, [3] * 4, [4] * 4))
        self.assertEqual(run["epochs"][0]["reward"], sum(map(len, completions)) / 4)
        scores = tilegrad.evaluate(adapter="rewarded", data=rows, generate=True, reward=length, **settings)
        self.assertEqual(scores["before"]["reward"], len(seen[-1][1][0]))
        with self.assertRaisesRegex(tilegrad.InputError, "KeyError(.|\n)*holds the run") as caught:
            tilegrad.finetune("base", rows, reward=broken, **training | {"out": "unrewarded"})
        self.assertIsInstance(caught.exception.__cause__, KeyError)
        with self.assertRaisesRegex(tilegrad.InputError, "no answer in 0.2 seconds"):
            tilegrad.finetune("base", rows, reward=lambda **_: time.sleep(1000), reward_timeout=0.2, **training)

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
