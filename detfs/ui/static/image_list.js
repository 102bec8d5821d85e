// The filtered list of thumbnails. Only the rows in view have elements.

import { $, createChangeDetector, createElement, showError } from "./dom.js";
import { buildUrl, getJson } from "./server.js";

const COLUMN_COUNT = 2;
const ROW_HEIGHT = 96;
const BADGE_SYMBOLS = { complete: "✓", labeled: "•", begun: "…" };
const VERDICTS = ["pass", "fail", "review", "unreadable"];

// The user's labels if there are any, and otherwise the model's result.
function formatBadge(state, boxCount, tags, [detectionCount, verdict] = []) {
  if (state !== "untouched") return tags.includes("good") ? "good" : `${BADGE_SYMBOLS[state]} ${boxCount}`;
  if (tags.includes("suggested")) return "suggested";
  return verdict === "review" || verdict === "unreadable" ? verdict : detectionCount || "";
}

export class ImageList {
  images = []; // { name, state, boxCount, classes, tags }
  filteredImages = [];
  mistakes = null; // { title, names }, which replaces the other filters
  currentName = null;
  results = new Map(); // by image name, the model's [detection count, verdict]
  verdicts = null; // { names, pendingCount }, while the state filter is a verdict
  buttons = new Map(); // by image name
  #haveClassesChanged = createChangeDetector();

  // `onMistakesChange` receives whether the list now shows mistakes.
  constructor(onSelect, onMistakesChange) {
    Object.assign(this, { onSelect, onMistakesChange });
    $("filters").oninput = $("mistakes").onclick = () => this.showMistakes(null);
    $("state-filter").addEventListener("change", () => this.fetchVerdicts().catch(showError));
    $("image-scroller").onscroll = () => this.render();
    new ResizeObserver(() => this.render()).observe($("image-scroller"));
  }

  // Those that a search lists, and that have no labels.
  get untouchedMatches() {
    return $("search").value.trim() && !this.mistakes ? this.filteredImages.filter(({ state }) => state === "untouched") : [];
  }

  async fetchImages() {
    const { images } = await getJson("images");
    this.images = images.map(([name, state, boxCount, classes, tags]) => ({ name, state, boxCount, classes, tags }));
    this.applyFilters();
  }

  async fetchVerdicts() {
    const verdict = $("state-filter").value;
    const response = VERDICTS.includes(verdict) ? await getJson("verdicts", { verdict }) : null;
    if (verdict !== $("state-filter").value || !(response || this.verdicts)) return;
    this.verdicts = response && { names: new Set(response.names), pendingCount: response.pending_count };
    this.applyFilters();
  }

  setResults(results) {
    this.results = new Map(Object.entries(results));
    this.render();
  }

  setClasses(names) {
    if (!this.#haveClassesChanged(names)) return;
    const { value } = $("class-filter");
    $("class-filter").replaceChildren(new Option("Any class", ""), ...names.map((name) => new Option(name, name, false, name === value)));
    this.applyFilters();
  }

  setCurrent(name) {
    this.currentName = name;
    const [scroller, index] = [$("image-scroller"), this.filteredImages.findIndex((image) => image.name === name)];
    const top = Math.floor(index / COLUMN_COUNT) * ROW_HEIGHT;
    if (index >= 0) scroller.scrollTop = Math.min(top, Math.max(scroller.scrollTop, top + ROW_HEIGHT - scroller.clientHeight));
    this.render();
  }

  showMistakes(mistakes) {
    if (mistakes || this.mistakes) this.onMistakesChange(Boolean(mistakes));
    this.mistakes = mistakes;
    Object.assign($("mistakes"), { hidden: !mistakes, textContent: `✕ ${mistakes?.title}` });
    this.applyFilters();
  }

  // Return the next (1) or previous (-1) name in the filter, which the current image may have left.
  findAdjacentName(direction) {
    const [{ images }, filtered] = [this, new Set(this.filteredImages)];
    const start = images.findIndex(({ name }) => name === this.currentName);
    for (let distance = 1; distance <= images.length; distance++) {
      const image = images.at((start + direction * distance) % images.length);
      if (filtered.has(image)) return image.name;
    }
    return null;
  }

  applyFilters() {
    const [query, state, label] = [$("search").value.trim().toLowerCase(), $("state-filter").value, $("class-filter").value];
    const matchesFilters = (image) =>
      image.name.toLowerCase().includes(query)
      && (!state || state === image.state || image.tags.includes(state) || (VERDICTS.includes(state) && this.verdicts?.names.has(image.name)))
      && (!label || image.classes.includes(label));
    this.filteredImages = this.images.filter(this.mistakes ? ({ name }) => this.mistakes.names.has(name) : matchesFilters);
    $("images").style.height = `${Math.ceil(this.filteredImages.length / COLUMN_COUNT) * ROW_HEIGHT}px`;
    const countImages = (state) => this.images.filter((image) => image.state === state).length;
    const counts = ["complete", "labeled", "begun"].filter(countImages).map((state) => ` · ${countImages(state)} ${state}`);
    if (this.verdicts?.pendingCount) counts.push(` · ${this.verdicts.pendingCount} await the model`);
    $("summary").textContent = `${this.filteredImages.length} of ${this.images.length} images${counts.join("")}`;
    const matchCount = this.untouchedMatches.length;
    Object.assign($("listed-good"), { hidden: matchCount < 2, textContent: `Mark ${matchCount} as good parts` });
    this.render();
  }

  render() {
    const { scrollTop, clientHeight } = $("image-scroller");
    const start = Math.max(0, Math.floor(scrollTop / ROW_HEIGHT) - 1) * COLUMN_COUNT;
    const images = this.filteredImages.slice(start, start + (Math.ceil(clientHeight / ROW_HEIGHT) + 3) * COLUMN_COUNT);
    const buttons = new Map(images.map(({ name }) => [name, this.buttons.get(name) ?? this.createButton(name)]));
    for (const [name, button] of this.buttons) if (!buttons.has(name)) button.remove();
    this.buttons = buttons;
    for (const [offset, { name, state, boxCount, tags }] of images.entries()) {
      const [button, index] = [buttons.get(name), start + offset];
      Object.assign(button.style, { top: `${Math.floor(index / COLUMN_COUNT) * ROW_HEIGHT}px`, left: `${(100 * (index % COLUMN_COUNT)) / COLUMN_COUNT}%` });
      Object.assign(button, { className: [state, ...tags].join(" "), ariaCurrent: name === this.currentName });
      button.dataset.badge = formatBadge(state, boxCount, tags, this.results.get(name));
      if (!button.isConnected) $("images").append(button);
    }
  }

  createButton(name) {
    const image = createElement("img", { alt: "", draggable: false, fetchPriority: "low", loading: "lazy", src: buildUrl("image", { name, max_size: 160 }) });
    return createElement("button", { title: name, onclick: () => this.onSelect(name) }, image, createElement("span", {}, createElement("bdi", {}, name.split("/").at(-1))));
  }
}
