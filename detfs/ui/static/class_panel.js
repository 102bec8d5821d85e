// The class list with its thresholds, and the anomaly tolerance.

import { $, createChangeDetector, createElement } from "./dom.js";

const COLORS = ["#4cc9ff", "#ffb340", "#6be38b", "#ff7ab8", "#c39bff", "#f4ee5a", "#4ff0d8", "#ff8266"];

export function getClassColor(classes, name) {
  const index = classes.findIndex((row) => row.name === name);
  return classes[index]?.color ?? COLORS[Math.max(0, index) % COLORS.length];
}

export class ClassPanel {
  #haveClassesChanged = createChangeDetector();
  #rows = new Map(); // by class name
  #unsavedValues = new Map(); // by slider, while it moves or is being saved

  // `handlers` has selectClass(name), editClass(name), previewThreshold(name, value), saveThreshold(name, value)
  // and saveAnomalyShift(value).
  constructor(handlers) {
    this.handlers = handlers;
    this.#connectSlider($("anomaly-shift"), (shift) => this.#showShift(shift), (shift) => handlers.saveAnomalyShift(shift));
  }

  render({ classes, detects_anomalies: detectsAnomalies, anomaly_shift: shift }, activeName, thresholds) {
    $("anomaly-row").hidden = !detectsAnomalies;
    this.#showShift(this.#unsavedValues.get($("anomaly-shift")) ?? shift);
    if (this.#haveClassesChanged(classes.map(({ name, color }) => [name, color]))) {
      this.#rows = new Map(classes.map(({ name }, index) => [name, this.#createRow(name, index, getClassColor(classes, name))]));
      $("classes").replaceChildren(...[...this.#rows.values()].map(({ element }) => element));
      for (const id of ["box-class", "class-names"]) $(id).replaceChildren(...classes.map(({ name }) => new Option(name, name)));
    }
    for (const { name, boxes } of classes) {
      const { button, count, slider, output } = this.#rows.get(name);
      const threshold = this.#unsavedValues.get(slider) ?? thresholds.get(name);
      button.ariaPressed = name === activeName;
      count.textContent = boxes;
      slider.hidden = output.hidden = threshold === undefined;
      if (threshold !== undefined) [slider.value, output.value] = [threshold, threshold.toFixed(2)];
    }
  }

  #showShift(shift) {
    [$("anomaly-shift").value, $("anomaly-value").value] = [shift, `${shift > 0 ? "+" : ""}${shift.toFixed(1)}`];
  }

  #connectSlider(slider, previewValue, saveValue) {
    slider.oninput = () => {
      this.#unsavedValues.set(slider, slider.valueAsNumber);
      previewValue(slider.valueAsNumber);
    };
    slider.onchange = async () => {
      const value = slider.valueAsNumber;
      await saveValue(value);
      if (this.#unsavedValues.get(slider) === value) this.#unsavedValues.delete(slider);
    };
    slider.onpointerup = () => slider.blur();
  }

  #createRow(name, index, color) {
    const key = createElement("i", {}, index < 9 ? index + 1 : "·");
    const count = createElement("span", { className: "muted" });
    const label = createElement("span", { className: "ellipsis" }, name);
    const button = createElement("button", { className: "class", onclick: () => this.handlers.selectClass(name) }, key, label, count);
    const editButton = createElement("button", { ariaLabel: `Edit ${name}`, title: "Rename, merge, recolor or delete", onclick: () => this.handlers.editClass(name) }, "Edit");
    const slider = createElement("input", { type: "range", min: 0.05, max: 1, step: 0.01, ariaLabel: `Threshold of ${name}`, title: "Threshold" });
    this.#connectSlider(slider, (value) => this.handlers.previewThreshold(name, value), (value) => this.handlers.saveThreshold(name, value));
    key.style.background = slider.style.accentColor = color;
    const output = createElement("output");
    return { element: createElement("div", {}, button, editButton, slider, output), button, count, slider, output };
  }
}
