// Rendering of the image and its boxes.

import { clamp, computeIntersection, getKey, getShorterSide } from "./boxes.js";
import { Viewport } from "./viewport.js";

const SVG = "http://www.w3.org/2000/svg";
const CAPTION_FONT = "600 13px system-ui, sans-serif";
const CAPTION_HEIGHT = 16;
const CAPTION_GAP = 4;
const MAX_CAPTIONED_BOXES = 60;
const MIN_HANDLE_SIDE = 24; // screen pixels; handles would cover a smaller box

const textContext = Object.assign(document.createElement("canvas").getContext("2d"), { font: CAPTION_FONT });
const toRect = ([x, y, right, bottom]) => ({ x, y, width: right - x, height: bottom - y });

function createSvgElement(name, attributes = {}) {
  const node = document.createElementNS(SVG, name);
  for (const pair of Object.entries(attributes)) node.setAttribute(...pair);
  return node;
}

export class Stage {
  // `getColor` maps an annotation to a color. `draft` is the { annotation, box } being dragged.
  constructor(element, getColor) {
    Object.assign(this, { element, getColor, annotations: [], selected: null, draft: null });
    this.image = element.querySelector("img");
    this.image.onload = () => (this.image.hidden = false);
    this.viewport = new Viewport(element, () => this.draw());
  }

  clearImage() {
    this.image.hidden = true; // or the previous image would show under the next one's boxes
    this.image.removeAttribute("src");
    this.showAnnotations([], null);
  }

  showImage(url, size) {
    this.image.src = url;
    this.viewport.setImageSize(size);
  }

  showAnnotations(annotations, selected) {
    Object.assign(this, { annotations, selected });
    this.draw();
  }

  draw() {
    const { viewport, draft } = this;
    const { x, y, width, height } = toRect(viewport.toScreenBox([0, 0, ...viewport.size]));
    const imageRendering = viewport.zoom > 5 ? "pixelated" : "auto";
    const bounds = { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${height}px` };
    Object.assign(this.image.style, bounds, { imageRendering });
    Object.assign(this.element.querySelector("canvas").style, bounds);
    const draftKey = getKey(draft?.annotation);
    const items = this.annotations
      .toSorted((a, b) => (a === this.selected) - (b === this.selected))
      .map((annotation) => [annotation, viewport.toScreenBox(getKey(annotation) === draftKey ? draft.box : annotation.box)]);
    if (draft && !draft.annotation) items.push([{ state: "new" }, viewport.toScreenBox(draft.box)]);
    const occupiedBoxes = items.map(([, screenBox]) => screenBox);
    this.element.querySelector("svg").replaceChildren(...items.map((item) => this.renderAnnotation(...item, occupiedBoxes)));
  }

  renderAnnotation(annotation, screenBox, occupiedBoxes) {
    const isSelected = annotation === this.selected;
    const group = createSvgElement("g", { class: annotation.state, color: this.getColor(annotation) });
    group.classList.toggle("selected", isSelected);
    group.append(createSvgElement("rect", { class: "outline", ...toRect(screenBox) }));
    if (isSelected && getShorterSide(screenBox) >= MIN_HANDLE_SIDE) {
      const [left, top, right, bottom] = screenBox;
      for (const x of [left, right]) for (const y of [top, bottom]) {
        group.append(createSvgElement("rect", { class: "handle", ...toRect([x - 4, y - 4, x + 4, y + 4]) }));
      }
    }
    const caption = [annotation.label ?? (annotation.state === "unreviewed" ? "unknown" : ""), annotation.score?.toFixed(2)].join(" ").trim();
    if (!caption || !(isSelected || this.annotations.length <= MAX_CAPTIONED_BOXES)) return group;
    const captionBox = this.findCaptionBox(caption, screenBox, occupiedBoxes, isSelected);
    if (captionBox) {
      occupiedBoxes.push(captionBox);
      group.append(Object.assign(createSvgElement("text", { x: captionBox[0], y: captionBox[3] - 4 }), { textContent: caption }));
    }
    return group;
  }

  // Return a position in view, above or below `box`, that covers no other box unless `isRequired`.
  findCaptionBox(caption, box, occupiedBoxes, isRequired) {
    const [screenWidth, screenHeight] = this.viewport.screenSize;
    if (!computeIntersection(box, [0, 0, screenWidth, screenHeight])) return null;
    const { width } = textContext.measureText(caption);
    const left = clamp(box[0], 0, Math.max(0, screenWidth - width));
    const candidates = [box[1] - CAPTION_GAP - CAPTION_HEIGHT, box[3] + CAPTION_GAP, Math.max(0, box[1]) + CAPTION_GAP]
      .map((top) => [left, top, left + width, top + CAPTION_HEIGHT])
      .filter(([, top, , bottom]) => top >= 0 && bottom <= screenHeight);
    const isFree = (candidate) => !occupiedBoxes.some((other) => computeIntersection(candidate, other));
    return candidates.find(isFree) ?? (isRequired ? candidates[0] : null);
  }
}
