// The loss curve, on a logarithmic scale.

const MARGIN = { left: 90, right: 30, top: 30, bottom: 60 };

export function drawCurve(canvas, losses, steps) {
  const pen = canvas.getContext("2d");
  const [right, bottom] = [canvas.width - MARGIN.right, canvas.height - MARGIN.bottom];
  const lowest = Math.min(-1, Math.floor(Math.log10(Math.max(Math.min(...losses), 1e-6))));
  const highest = Math.log10(Math.max(...losses));
  const x = (step) => MARGIN.left + (step / steps) * (right - MARGIN.left);
  const y = (loss) => bottom - ((Math.log10(loss) - lowest) / (highest - lowest)) * (bottom - MARGIN.top);
  const line = (points, strokeStyle) => {
    Object.assign(pen, { strokeStyle, lineWidth: 2, lineJoin: "round" });
    pen.beginPath();
    points.forEach((point) => pen.lineTo(...point));
    pen.stroke();
  };

  pen.reset();
  Object.assign(pen, { font: "24px system-ui, sans-serif", fillStyle: "#5b6675", textAlign: "right" });
  for (let power = lowest; power <= highest; power++) {
    const level = y(10 ** power);
    line([[MARGIN.left, level], [right, level]], "#e2e7ee");
    pen.fillText((10 ** power).toFixed(Math.max(-power, 0)), MARGIN.left - 12, level + 8);
  }
  pen.fillText(`step ${losses.length} of ${Math.round(steps)}`, right, canvas.height - 20);
  line(losses.map((loss, step) => [x(step), y(loss)]), "#2563eb");
}
