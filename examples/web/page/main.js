// Trains the classifier while drawing its loss, and then classifies what the visitor draws.

import { drawCurve } from "./curve.js";
import { Pad } from "./pad.js";
import loadModule, { Classifier } from "./tilegrad_web.js";

const EPOCHS = 20;
const element = (id) => document.getElementById(id);

function report(state, message) {
  document.body.dataset.state = state;
  element("status").textContent = message;
}

async function train(classifier) {
  const losses = [];
  for (let epoch = 1; epoch <= EPOCHS; epoch++) {
    report("training", `Training on ${classifier.adapter()}: epoch ${epoch} of ${EPOCHS}`);
    losses.push(...(await classifier.trainEpoch(epoch)));
    drawCurve(element("curve"), losses, (losses.length / epoch) * EPOCHS);
    element("accuracy").value = (await classifier.accuracy()).toFixed(3);
  }
  report("trained", `Trained for ${losses.length} steps on ${classifier.adapter()}.`);
}

function showGuess(probabilities) {
  element("guess").value = probabilities ? probabilities.indexOf(Math.max(...probabilities)) : "–";
  const rows = Array.from({ length: 10 }, (_, digit) => {
    const row = document.createElement("li");
    row.append(Object.assign(document.createElement("progress"), { value: probabilities?.[digit] ?? 0 }));
    return row;
  });
  element("probabilities").replaceChildren(...rows);
}

async function main() {
  if (!(await navigator.gpu?.requestAdapter())) {
    throw new Error("This browser has no WebGPU, or has it turned off. Try a recent Chrome, Edge, Firefox or Safari.");
  }
  const pad = new Pad(element("pad"));
  element("clear").onclick = () => pad.clear();
  showGuess(null);
  await loadModule();
  const classifier = await Classifier.open();
  await train(classifier);
  pad.onchange = () => classify(classifier, pad).catch(fail);
  await classify(classifier, pad);
}

async function classify(classifier, pad) {
  const pixels = pad.pixels();
  showGuess(pixels && (await classifier.classify(pixels)));
}

const fail = (error) => report("failed", error.message);
main().catch(fail);
