// The open image's annotations and predictions, and edits with undo and redo.

import { findAnnotation, getKey, isSameObject } from "./boxes.js";
import { $, showError } from "./dom.js";
import { getJson, postJson } from "./server.js";

const CONFLICT_STATUS = 409;

const isPrediction = (annotation) => "score" in annotation; // Other annotations are stored.

async function postWithStatus(...request) {
  $("saved").textContent = "Saving…";
  try {
    const response = await postJson(...request);
    $("saved").textContent = "Saved";
    return response;
  } catch (error) {
    $("saved").textContent = "Not saved";
    throw error;
  }
}

export class Editor {
  name = null;
  image = null; // null while loading
  prediction = null; // the server's response; null while loading
  thresholds = new Map(); // the model's, by class name
  isShowingMistakes = false; // whether to request the predictions that the quality panel counted
  selected = null;
  history = { undo: [], redo: [] };
  #isPredictionOutdated = false;
  #predictionRequest = null;

  constructor(onPredictions) {
    this.onPredictions = onPredictions;
  }

  get isPredicting() {
    return Boolean(this.#predictionRequest);
  }

  // What the model returns at its thresholds, which it compares in float32. An unknown has no label.
  get detections() {
    return (this.prediction?.detections ?? []).filter(({ score, label }) => !label || score >= Math.fround(this.thresholds.get(label)));
  }

  // The stored boxes, then the detections that none of them covers, by descending score.
  get annotations() {
    const stored = this.image?.annotations ?? [];
    const detections = this.detections.filter((detection) => !this.#isCovered(detection));
    // A selected prediction stays until it is decided, even if an updated model no longer makes it.
    if (!this.selected || !isPrediction(this.selected) || this.#isCovered(this.selected)) return [...stored, ...detections];
    if (findAnnotation(detections, this.selected)) return [...stored, ...detections];
    return [...stored, this.selected, ...detections.filter(({ box, label }) => label !== this.selected.label || !isSameObject(box, this.selected.box))];
  }

  #isCovered({ box, label }) {
    return (this.image?.annotations ?? []).some((other) => isSameObject(other.box, box, !label || [label, null].includes(other.label)));
  }

  async openImage(name) {
    Object.assign(this, { name, image: null, prediction: null, selected: null });
    await this.reloadImage();
  }

  async reloadImage() {
    this.image = await getJson("annotations", { name: this.name });
    this.fetchPredictions();
  }

  // At most one request is open, or quick edits would use up the browser's connections and delay saving.
  fetchPredictions() {
    this.#isPredictionOutdated = true;
    return (this.#predictionRequest ??= this.#fetchLatestPrediction());
  }

  async #fetchLatestPrediction() {
    while (this.#isPredictionOutdated) {
      this.#isPredictionOutdated = false;
      const { name } = this;
      const response = await getJson("predictions", { name, left_out: this.isShowingMistakes }).catch(showError);
      if (this.#isPredictionOutdated || name !== this.name) continue;
      if (response) this.thresholds = new Map(Object.entries(response.thresholds));
      const detections = (response?.detections ?? []).map(({ label, ...fields }) => ({ ...fields, label: this.thresholds.has(label) ? label : null, state: "unreviewed" }));
      this.prediction = { ...response, detections };
    }
    this.#predictionRequest = null;
    this.onPredictions();
  }

  // Replace the displayed annotations in `remove` with those in `add`, and return the saved ones.
  replaceAnnotations(remove, add, fields = {}) {
    return this.applyEdit({ remove: remove.filter((annotation) => !isPrediction(annotation)), add, ...fields });
  }

  // Accept the `displayed` annotations that no stored box covers by now. Of overlapping ones, the best is accepted.
  acceptAnnotations(displayed, fields) {
    const accepted = [];
    for (const annotation of displayed) {
      const isUndecided = isPrediction(annotation) ? !this.#isCovered(annotation) : findAnnotation(this.image.annotations, annotation);
      if (isUndecided && !accepted.some(({ box }) => isSameObject(box, annotation.box))) accepted.push(annotation);
    }
    return this.replaceAnnotations(accepted, accepted.map(({ box, label }) => ({ box, label, state: "accepted" })), fields);
  }

  async applyEdit(edit) {
    const inverse = await this.#saveEdit(edit);
    this.history.undo.push({ name: this.name, edit: inverse });
    this.history.redo.length = 0;
    return inverse.remove;
  }

  // Save `edits`, which are keyed by image name, as one step of the history. `inverses` undo them.
  async applyBatch(edits, inverses) {
    this.history.undo.push(await this.#saveEntry({ name: Object.keys(edits)[0], edits, inverses }));
    this.history.redo.length = 0;
  }

  // `direction` is "undo" or "redo". Only a conflict drops an entry; after other errors it can be retried.
  async applyHistoryEntry(direction) {
    const entries = this.history[direction];
    try {
      this.history[direction === "undo" ? "redo" : "undo"].push(await this.#saveEntry(entries.at(-1)));
    } catch (error) {
      if (error.status === CONFLICT_STATUS) entries.pop();
      throw error;
    }
    entries.pop();
  }

  // Save a history entry, and return its inverse.
  async #saveEntry({ name, edit, edits, inverses }) {
    if (edit) return { name, edit: await this.#saveEdit(edit) };
    await postWithStatus("annotations/batch", {}, edits);
    await this.reloadImage().catch(showError);
    return { name, edits: inverses, inverses: edits };
  }

  // Save `edit`, and return its inverse.
  async #saveEdit(edit) {
    const { name, image: before } = this;
    try {
      this.image = await postWithStatus("annotations", { name }, edit);
    } catch (error) {
      this.image = await getJson("annotations", { name }).catch(() => before);
      throw error;
    }
    this.fetchPredictions();
    const previousKeys = new Set(before.annotations.map(getKey));
    for (const annotation of edit.remove ?? []) previousKeys.delete(getKey(annotation));
    const isRequested = ({ box }) => edit.add?.some((other) => other.box.every((value, side) => Math.abs(value - box[side]) < 0.01));
    const inverse = { remove: this.image.annotations.filter((box) => !previousKeys.has(getKey(box)) && isRequested(box)), add: edit.remove };
    for (const key of ["complete", "good", "held_out"]) if (before[key] !== this.image[key]) inverse[key] = before[key];
    return inverse;
  }
}
