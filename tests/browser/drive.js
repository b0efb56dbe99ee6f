// Drives the web example in headless Chromium, and runs conformance cases there. `.ci/browser` sets it all up.
//
//   CHROMIUM=/path/to/chromium node drive.js URL SCREENSHOT.png [FOLDER OF CASES]

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { chromium } from "playwright-core";

const [url, screenshot, casesFolder] = process.argv.slice(2);
const MINUTE = 60_000;
const PART = 100;

// Strokes on a pad of side 1, off-centre and of different sizes.
const ellipse = (x, y, across, down) =>
  Array.from({ length: 25 }, (_, step) => [x + across * Math.sin(step / 3.8), y - down * Math.cos(step / 3.8)]);
const DRAWINGS = [
  [0, [ellipse(0.35, 0.4, 0.16, 0.25)]],
  [1, [[[0.7, 0.15], [0.7, 0.85]]]],
  [2, [[[0.3, 0.3], [0.42, 0.15], [0.6, 0.18], [0.64, 0.38], [0.3, 0.82], [0.75, 0.82]]]],
  [3, [[[0.32, 0.22], [0.5, 0.14], [0.65, 0.22], [0.63, 0.38], [0.46, 0.48], [0.66, 0.56], [0.7, 0.73], [0.54, 0.85], [0.31, 0.8]]]],
];

// Each file's share, as "every nth case", on each kind of device. Chromium compiles shaders slowly.
const RUNS = [
  ["gpu", "core.jsonl", 1],
  ["workgroup", "core.jsonl", 53],
  ["gpu", "ops.jsonl", 11],
  ["constrained", "ops.jsonl", 43],
  ["cpu", "ops.jsonl", 1],
];

/** Runs `body` on the page in a new browser, and fails if anything reached the console as an error or a warning. */
async function onPage(body, beforeLoad = () => {}) {
  const args = ["--enable-unsafe-webgpu", "--disable-quic"];
  const browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args });
  try {
    const page = await browser.newPage({ viewport: { width: 1080, height: 560 } });
    const complaints = [];
    page.on("console", (message) => ["error", "warning"].includes(message.type()) && complaints.push(message.text()));
    page.on("pageerror", (error) => complaints.push(error.message));
    await page.addInitScript(beforeLoad);
    await page.goto(url);
    await page.waitForSelector("body:is([data-state=trained], [data-state=failed])", { timeout: 5 * MINUTE });
    await body(page).finally(() => complaints.slice(0, 5).forEach((complaint) => console.error(complaint)));
    assert.equal(complaints.length, 0, "the console has errors or warnings");
  } finally {
    await browser.close();
  }
}

async function draw(page, strokes) {
  await page.click("#clear");
  const pad = await page.locator("#pad").boundingBox();
  const moveTo = ([x, y]) => page.mouse.move(pad.x + x * pad.width, pad.y + y * pad.height);
  for (const stroke of strokes) {
    await moveTo(stroke[0]);
    await page.mouse.down();
    for (const point of stroke) await moveTo(point);
    await page.mouse.up();
  }
  await page.locator("#guess", { hasText: /\d/ }).waitFor();
  return Number(await page.textContent("#guess"));
}

const openRunner = (page, kind) =>
  page.evaluateHandle(async (kind) => (await import("./tilegrad_web.js")).Runner.open(kind), kind);

test("a browser without WebGPU is told so", () =>
  onPage(
    async (page) => assert.match(await page.textContent("#status"), /has no WebGPU/),
    () => delete Navigator.prototype.gpu,
  ));

test("in Chromium", (suite) =>
  onPage(async (page) => {
    await suite.test("the page trains past 0.93 and reads drawn digits", async (check) => {
      assert.match(await page.textContent("#status"), /^Trained/);
      const accuracy = Number(await page.textContent("#accuracy"));
      check.diagnostic(`test accuracy ${accuracy}`);
      assert.ok(accuracy > 0.93);
      for (const [digit, strokes] of DRAWINGS) assert.equal(await draw(page, strokes), digit);
      await page.screenshot({ path: screenshot });
    });

    await suite.test("a read that would wait for the GPU is a clear error", async () => {
      const read = async (kind) => (await openRunner(page, kind)).evaluate((runner) => runner.blockingRead());
      await assert.rejects(read("workgroup"), /item: .*async/);
      assert.equal(await read("cpu"), 3);
    });

    for (const [kind, file, nth] of RUNS) {
      await suite.test(`${file} on ${kind}`, { skip: !casesFolder && "no folder of cases was given" }, async (check) => {
        const lines = readFileSync(join(casesFolder, file), "utf8").trim().split("\n").filter((_, at) => at % nth === 0);
        const runner = await openRunner(page, kind);
        const failures = [];
        // In parts, so that a long run shows progress.
        for (let done = 0; done < lines.length; done += PART) {
          const part = lines.slice(done, done + PART).join("\n");
          failures.push(...(await runner.evaluate((runner, text) => runner.failures(text), part)));
          console.error(`${file} on ${kind}: ${Math.min(done + PART, lines.length)} run, ${failures.length} failed`);
        }
        check.diagnostic(`passed ${lines.length - failures.length} of ${lines.length}`);
        assert.equal(failures.length, 0, failures.slice(0, 20).join("\n"));
      });
    }
  }));
