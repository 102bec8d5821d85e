// Keys, buttons and file drops, mapped to the commands of app.js.

import { $, onSingleClick } from "./dom.js";

const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const PAN_KEYS = { j: "ArrowLeft", l: "ArrowRight", i: "ArrowUp", k: "ArrowDown" };
// These commands ignore key repeat and the second click of a double click.
const DECISIONS = new Set(["accept", "reject", "acceptAll", "finishImage", "markEmpty", "markComplete", "markGood", "markListedGood", "openUnknowns", "holdOut", "train", "cancelTraining", "addClass"]);
const KEYS = {
  ArrowLeft: "openPrevious", ArrowRight: "openNext", ArrowUp: "selectPrevious", ArrowDown: "selectNext", n: "openSuggested",
  a: "accept", A: "acceptAll", d: "finishImage", x: "reject", Delete: "reject", Backspace: "reject", e: "markEmpty", c: "markComplete", h: "holdOut",
  g: "markGood", m: "toggleHeatMap", f: "fit", "+": "zoomIn", "=": "zoomIn", "-": "zoomOut", Escape: "cancel",
};
const CONTROL_KEYS = { z: "undo", Z: "redo", y: "redo" };

// Return the name and the arguments of the key's command.
function findKeyCommand(event) {
  const key = event.key.length === 1 ? event.key[event.shiftKey ? "toUpperCase" : "toLowerCase"]() : event.key;
  if (event.ctrlKey || event.metaKey) return [CONTROL_KEYS[key]];
  if (event.shiftKey && key in DIRECTIONS) return ["nudge", DIRECTIONS[key], event.altKey];
  if (event.altKey) return [];
  const digit = /^(?:Digit|Numpad)([1-9])$/.exec(event.code)?.[1];
  if (digit && !(key in KEYS)) return [event.shiftKey ? "relabelByIndex" : "selectClassByIndex", digit - 1];
  return key in PAN_KEYS ? ["pan", DIRECTIONS[PAN_KEYS[key]]] : [KEYS[key]];
}

export function connectControls(commands, gestures) {
  onkeydown = (event) => {
    const isSliding = event.target.type === "range" && event.key in DIRECTIONS;
    if (isSliding || event.target.matches("select, input:not([type=range])") || document.querySelector("dialog[open]")) return;
    const [name, ...values] = findKeyCommand(event);
    if (name || event.key === " ") event.preventDefault();
    if (event.key === " ") gestures.isSpacePressed = true;
    if (name && !(event.repeat && DECISIONS.has(name))) commands[name](...values);
  };
  onkeyup = (event) => {
    if (event.key === " " && gestures.isSpacePressed) {
      gestures.isSpacePressed = false;
      event.preventDefault(); // Firefox would click the focused button.
    }
  };
  onblur = () => (gestures.isSpacePressed = false);

  for (const button of document.querySelectorAll("[data-command]")) {
    const { command, direction } = button.dataset;
    const runCommand = () => commands[command](DIRECTIONS[direction]);
    DECISIONS.has(command) ? onSingleClick(button, runCommand) : button.addEventListener("click", runCommand);
  }
  for (const select of document.querySelectorAll("select")) select.addEventListener("change", () => select.blur());
  $("box-class").onchange = () => commands.relabel($("box-class").value);
  $("display").oninput = () => {
    $("stage").querySelector("img").style.filter = `brightness(${2 ** $("brightness").value}) contrast(${2 ** $("contrast").value})`;
  };
  $("display").onreset = () => ($("stage").querySelector("img").style.filter = "");

  ondragover = (event) => event.preventDefault();
  ondrop = (event) => {
    event.preventDefault();
    commands.uploadImages([...event.dataTransfer.files]);
  };
  addEventListener("beforeunload", (event) => $("saved").textContent === "Saving…" && event.preventDefault());
}
