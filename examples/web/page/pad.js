// A pad to draw on. It keeps the strokes, so that a digit of any size can be redrawn as the training set has them.

// The set's digits fill the height of a 32 × 32 bitmap, in strokes about this wide, averaged over 4 × 4 blocks.
const BITMAP = 32;
const BLOCK = 4;
const STROKE = 6;
const WIDEST = 22;

function paint(pen, strokes, lineWidth) {
  Object.assign(pen, { lineWidth, lineCap: "round", lineJoin: "round", strokeStyle: "#1c2430" });
  for (const stroke of strokes) {
    pen.beginPath();
    [stroke[0], ...stroke].forEach((point) => pen.lineTo(...point));
    pen.stroke();
  }
}

export class Pad {
  #canvas;
  #strokes = [];
  #drawing = false;
  onchange = () => {};

  constructor(canvas) {
    this.#canvas = canvas;
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.#drawing = true;
      this.#strokes.push([]);
      this.#extend(event);
    };
    canvas.onpointermove = (event) => this.#extend(event);
    canvas.onlostpointercapture = () => {
      this.#drawing = false;
      this.onchange();
    };
  }

  clear() {
    this.#strokes = [];
    this.#canvas.getContext("2d").reset();
    this.onchange();
  }

  /** The drawing as 8 × 8 shares of ink, or null if there is none. */
  pixels() {
    const points = this.#strokes.flat();
    if (points.length === 0) return null;
    const [across, down] = [0, 1].map((axis) => {
      const places = points.map((point) => point[axis]);
      const [low, high] = [Math.min(...places), Math.max(...places)];
      return { middle: (low + high) / 2, size: Math.max(high - low, 1) };
    });
    const scaleDown = (BITMAP - STROKE) / down.size;
    const scaleAcross = Math.min(scaleDown, (WIDEST - STROKE) / across.size);
    const fit = ([x, y]) => [BITMAP / 2 + (x - across.middle) * scaleAcross, BITMAP / 2 + (y - down.middle) * scaleDown];

    const pen = new OffscreenCanvas(BITMAP, BITMAP).getContext("2d", { willReadFrequently: true });
    paint(pen, this.#strokes.map((stroke) => stroke.map(fit)), STROKE);
    const side = BITMAP / BLOCK;
    return Float32Array.from({ length: side * side }, (_, place) => {
      const block = pen.getImageData((place % side) * BLOCK, Math.floor(place / side) * BLOCK, BLOCK, BLOCK).data;
      const opacities = block.filter((_, channel) => channel % 4 === 3);
      return opacities.reduce((sum, opacity) => sum + opacity, 0) / (255 * opacities.length);
    });
  }

  #extend(event) {
    if (!this.#drawing) return;
    const scale = this.#canvas.width / this.#canvas.clientWidth;
    this.#strokes.at(-1).push([event.offsetX * scale, event.offsetY * scale]);
    const pen = this.#canvas.getContext("2d");
    pen.reset();
    paint(pen, this.#strokes, 22);
  }
}
