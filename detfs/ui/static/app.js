// The page's commands, and the rendering that connect its modules.

import { ALL_SIDES, findAnnotation, getShorterSide, shiftSides } from "./boxes.js";
import { addClass, editClass } from "./class_dialog.js";
import { ClassPanel, getClassColor } from "./class_panel.js";
import { connectControls } from "./controls.js";
import { $, createChangeDetector, showError, showMessage } from "./dom.js";
import { Editor } from "./editor.js";
import { Gestures } from "./gestures.js";
import { HeatMap } from "./heat_map.js";
import { ImageList } from "./image_list.js";
import { renderImagePanel } from "./image_panel.js";
import { startPolling } from "./polling.js";
import { buildUrl, directory, getJson, postJson } from "./server.js";
import { Stage } from "./stage.js";
import { connectDownloads, renderTasks } from "./tasks.js";
import { UnknownsDialog } from "./unknowns_dialog.js";

const ZOOM_STEP = 1.5;
const PAN_STEP = 80; // screen pixels
const STATE_COLORS = { rejected: "#ff6b6b", ignored: "#c5ccd6" };
const UNKNOWN_COLOR = "#ffffff";

let status = await getJson("status");
let activeClass = null; // of the next box that is drawn
let pendingBox = null; // drawn, and not yet saved

const editor = new Editor(render);
const getBoxColor = ({ state, label }) =>
  STATE_COLORS[state] ?? (state === "unreviewed" && !label ? UNKNOWN_COLOR : getClassColor(status.classes, label ?? activeClass));
const stage = new Stage($("stage"), getBoxColor);
const heatMap = new HeatMap($("stage").querySelector("canvas"));
const { viewport } = stage;
const getUndecidedInView = () => editor.annotations.filter(({ state, box }) => state === "unreviewed" && viewport.isInView(box));

function render() {
  const { annotations } = editor;
  const selected = (editor.selected = editor.selected && findAnnotation(annotations, editor.selected));
  if (!status.classes.some(({ name }) => name === activeClass)) activeClass = status.classes[0]?.name;
  stage.showAnnotations(pendingBox ? [...annotations, { box: pendingBox, state: "new" }] : annotations, selected);
  heatMap.render(editor.prediction?.anomaly_map);
  classPanel.render(status, activeClass, editor.thresholds);
  unknownsDialog.render(status);
  renderImagePanel(editor, status, heatMap);
  renderTasks(status);
}

// Tasks run sequentially, so that each sees the state that its predecessor saved.
let queue = Promise.resolve();
const enqueue = (task) => (queue = queue.then(task).catch(showError).then(render));

// Like `enqueue`, but the caller receives the task's result or error.
const enqueueWithResult = (task) => new Promise((resolve, reject) => enqueue(() => task().then(resolve, reject)));

// An edit applies to the image that was on view when it was requested, or not at all.
function enqueueEdit(task) {
  const { name, image } = editor;
  if (image && !stage.image.hidden) return enqueue(() => editor.name === name && editor.image && task());
}

// Likewise for the selected box. One that is out of view is brought into view instead.
function editSelected(task) {
  const annotation = editor.selected;
  if (!annotation) return;
  if (!viewport.isInView(annotation.box)) return viewport.revealBox(annotation.box);
  enqueueEdit(() => findAnnotation(editor.annotations, annotation) && task(annotation));
}

async function openImage(name) {
  if (!name) return;
  gestures.cancelDrag();
  stage.clearImage();
  heatMap.render(null);
  imageList.setCurrent(name);
  $("name").textContent = $("name").title = name;
  history.replaceState(null, "", `#${encodeURIComponent(name)}`);
  await editor.openImage(name);
  stage.showImage(buildUrl("image", { name }), editor.image.size);
}

// Resolve to the class that the user names, which becomes the active one, or to null.
async function promptActiveClass(mode) {
  const name = await addClass(mode);
  await refreshStatus();
  activeClass = name ?? activeClass;
  return name;
}

// An unknown is never saved under a class that the user did not name for it.
async function replaceBox(annotation, { box = annotation.box, label = annotation.label, state = annotation.state }) {
  if (state !== "rejected" && !(label ??= await promptActiveClass("box"))) return;
  const replacement = { box, label, state: state === "unreviewed" ? "accepted" : state };
  [editor.selected] = await editor.replaceAnnotations([annotation], [replacement]);
}

// Deciding a prediction selects the next one in view.
async function decideBox(annotation, state) {
  const isDeletion = state === "rejected" && annotation.state !== "unreviewed";
  let { box, label } = annotation;
  if (state === "accepted" && !(label ??= await promptActiveClass("box"))) return;
  await editor.replaceAnnotations([annotation], isDeletion ? [] : [{ box, state, label }]);
  editor.selected = null;
  if (!isDeletion) [editor.selected] = getUndecidedInView();
}

function selectBox(annotation) {
  editor.selected = annotation;
  render();
}

function cycleSelection(direction) {
  const { annotations, selected } = editor;
  const index = selected ? annotations.indexOf(findAnnotation(annotations, selected)) + direction : Math.min(0, direction);
  selectBox(annotations.at(index % annotations.length));
  if (editor.selected) viewport.revealBox(editor.selected.box);
}

async function applyHistoryEntry(direction) {
  const entry = editor.history[direction].at(-1);
  if (!entry) return;
  if (entry.name !== editor.name || !editor.image) await openImage(entry.name);
  await editor.applyHistoryEntry(direction);
}

// `members` are [image name, box] pairs.
async function labelBoxes(members, className) {
  const { name: label } = await postJson("classes/add", { name: className });
  const groups = [...Map.groupBy(members, ([name]) => name)];
  const buildEdits = (key) => Object.fromEntries(groups.map(([name, rows]) => [name, { [key]: rows.map(([, box]) => ({ box, state: "accepted", label })) }]));
  await editor.applyBatch(buildEdits("add"), buildEdits("remove"));
}

// Choosing a class never changes a box: only `relabel` does.
const commands = {
  openImage: (name) => enqueue(() => openImage(name)),
  openPrevious: () => enqueue(() => openImage(imageList.findAdjacentName(-1))),
  openNext: () => enqueue(() => openImage(imageList.findAdjacentName(1))),
  openSuggested: () => enqueue(async () => {
    const { name } = await getJson("next", { name: editor.name });
    name ? await openImage(name) : showMessage("All other images are labeled.");
  }),
  uploadImages: (files) => enqueue(async () => {
    const names = [];
    for (const file of files) await postJson("images", { file_name: file.name }, file).then(({ name }) => names.push(name), showError);
    await imageList.fetchImages();
    await openImage(names[0]);
  }),

  selectBox,
  selectPrevious: () => cycleSelection(-1),
  selectNext: () => cycleSelection(1),
  cancel: () => gestures.cancelDrag() || selectBox(null),
  fit: () => viewport.fit(),
  zoomIn: () => viewport.zoomBy(ZOOM_STEP),
  zoomOut: () => viewport.zoomBy(1 / ZOOM_STEP),
  pan: (direction) => viewport.panBy(direction.map((value) => value * PAN_STEP)),

  addBox: (box) => enqueueEdit(async () => {
    pendingBox = box;
    selectBox(null);
    try {
      if (!activeClass) await promptActiveClass("box");
      if (activeClass) await editor.replaceAnnotations([], [{ box, state: "accepted", label: activeClass }]);
    } finally {
      pendingBox = null;
    }
  }),
  moveBox: (annotation, box) => enqueueEdit(() => replaceBox(annotation, { box })),
  nudge: (direction, isResize = false) => enqueueEdit(() => {
    const { selected, image } = editor;
    if (!selected) return;
    if (!viewport.isInView(selected.box)) return viewport.revealBox(selected.box);
    const box = shiftSides(selected.box, isResize ? [2, 3] : ALL_SIDES, direction, image.size);
    if (getShorterSide(box) > 0) return replaceBox(selected, { box });
  }),
  accept: () => editSelected((annotation) => annotation.state === "accepted" || decideBox(annotation, "accepted")),
  reject: () => editSelected((annotation) => decideBox(annotation, "rejected")),
  acceptAll() {
    const displayed = getUndecidedInView().filter(({ label }) => label);
    enqueueEdit(() => displayed.length && editor.acceptAnnotations(displayed));
  },
  // Unless the user can see every prediction, and each has a class, nothing is saved.
  finishImage() {
    const displayed = editor.annotations.filter(({ state }) => state === "unreviewed");
    if (!editor.prediction?.verdict) return;
    if (displayed.some(({ label }) => !label)) return showMessage("Name or reject each unknown first.");
    if (displayed.some(({ box }) => !viewport.isInView(box))) return viewport.fit();
    enqueueEdit(async () => {
      await editor.acceptAnnotations(displayed, { complete: true });
      const nextName = imageList.findAdjacentName(1);
      if (nextName !== editor.name) await openImage(nextName);
    });
  },
  relabel: (label) => label && editSelected((annotation) => replaceBox(annotation, { label, state: annotation.state === "ignored" ? "ignored" : "accepted" })),
  relabelByIndex: (index) => commands.relabel(status.classes[index]?.name),
  markComplete: () => enqueueEdit(() => $("complete").disabled || editor.applyEdit({ complete: !editor.image.complete })),
  markEmpty: () => enqueueEdit(() => editor.applyEdit(editor.image.empty && !editor.image.good ? { complete: false } : { empty: true, good: false })),
  markGood: () => enqueueEdit(() => editor.applyEdit(editor.image.good ? { complete: false } : { good: true })),
  markListedGood() {
    const names = imageList.untouchedMatches.map(({ name }) => name);
    const buildEdits = (edit) => Object.fromEntries(names.map((name) => [name, edit]));
    if (!confirm(`Mark these ${names.length} images as good parts, without defects?`)) return;
    enqueue(() => editor.applyBatch(buildEdits({ good: true }), buildEdits({ complete: false })));
  },
  toggleHeatMap: () => enqueue(() => (heatMap.isEnabled = !heatMap.isEnabled)),
  openUnknowns: () => enqueue(() => unknownsDialog.open(refreshStatus)),
  holdOut: () => enqueueEdit(() => editor.applyEdit({ held_out: !editor.image.held_out })),
  undo: () => enqueue(() => applyHistoryEntry("undo")),
  redo: () => enqueue(() => applyHistoryEntry("redo")),

  selectClass: (name) => enqueue(() => (activeClass = name)),
  selectClassByIndex: (index) => enqueue(() => (activeClass = status.classes[index]?.name ?? activeClass)),
  addClass: () => enqueue(() => promptActiveClass("new")),
  editClass: (name) => enqueue(async () => {
    const newName = await editClass(status.classes, name);
    // The history refers to the old name.
    if (newName !== name) Object.assign(editor, { history: { undo: [], redo: [] }, prediction: null, selected: null });
    await refreshStatus();
    if (activeClass === name) activeClass = newName;
  }),
  previewThreshold(name, threshold) {
    editor.thresholds.set(name, threshold);
    selectBox(null);
  },
  // Predictions carry the saved thresholds, so a slider whose value was not saved returns.
  saveThreshold: (name, threshold) => enqueue(() => postJson("threshold", { name, threshold }).finally(() => editor.fetchPredictions())),
  saveAnomalyShift: (shift) => enqueue(() => postJson("anomaly-shift", { shift }).then(refreshStatus)),
  cancelSearch: () => enqueue(() => postJson("search/cancel")),
  train: () => enqueue(() => postJson("train").then(refreshStatus)),
  cancelTraining: () => enqueue(() => postJson("cancel")),
};

const gestures = new Gestures(stage, commands);
const classPanel = new ClassPanel(commands);
const imageList = new ImageList(commands.openImage, (isShowingMistakes) => {
  editor.isShowingMistakes = isShowingMistakes;
  editor.fetchPredictions();
});
const unknownsDialog = new UnknownsDialog((members, className) => enqueueWithResult(() => labelBoxes(members, className)));
const hasVersionChanged = createChangeDetector();

async function refreshStatus() {
  status = await getJson("status");
  if (hasVersionChanged(status.version, status.model_version) && editor.image) await editor.reloadImage();
  return status;
}

function showMistakes(mistakes) {
  imageList.showMistakes(mistakes);
  commands.openImage(imageList.filteredImages[0]?.name);
}

document.title = `${directory.name} · detfs`;
$("directory").textContent = directory.name;
connectControls(commands, gestures);
connectDownloads();
await imageList.fetchImages();
const { images } = imageList;
commands.openImage((images.find(({ name }) => `#${encodeURIComponent(name)}` === location.hash) ?? images[0])?.name);
// Only `refreshStatus` is queued, so that the slower requests delay no edit.
startPolling({ fetchStatus: () => enqueueWithResult(refreshStatus), imageList, showMistakes, onDisconnect: hasVersionChanged });
