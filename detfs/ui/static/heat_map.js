// The anomaly map, drawn over the image with one canvas pixel per grid cell.

// Scores are in percent, and a region is anomalous from 50.
const MIN_VISIBLE_SCORE = 15;
const ANOMALOUS_SCORE = 50;
const MAX_OPACITY = 0.55;

// From transparent yellow to red, which it reaches at ANOMALOUS_SCORE.
function getColor(score) {
  const level = Math.min(1, Math.max(0, score - MIN_VISIBLE_SCORE) / (ANOMALOUS_SCORE - MIN_VISIBLE_SCORE));
  return [255, 220 * (1 - level), 0, 255 * MAX_OPACITY * level];
}

export class HeatMap {
  isEnabled = true;
  #rows = null;

  constructor(canvas) {
    this.canvas = canvas;
  }

  // `rows` of scores span the image. Null hides the map.
  render(rows) {
    this.canvas.hidden = !(rows && this.isEnabled);
    if (!rows || rows === this.#rows) return;
    this.#rows = rows;
    const pixels = new ImageData(new Uint8ClampedArray(rows.flat().flatMap(getColor)), rows[0].length);
    Object.assign(this.canvas, { width: pixels.width, height: pixels.height });
    this.canvas.getContext("2d").putImageData(pixels, 0, 0);
  }
}
