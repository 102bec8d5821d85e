// The open image's verdict, the state of its buttons, and the hint below it.

import { $ } from "./dom.js";

const MIN_GOOD_COUNT = 10; // for a reliable anomaly threshold

function formatHint({ image, annotations }, { classes, good_count: goodCount, is_trained: isTrained, detects_anomalies: detectsAnomalies }) {
  const undecided = annotations.filter(({ state }) => state === "unreviewed");
  if (image?.held_out) return "This image is held out: once complete, it measures the model, which does not learn from it.";
  if (image?.good && goodCount < MIN_GOOD_COUNT) return `Good parts: ${goodCount}. Mark ${MIN_GOOD_COUNT} or more, or the anomaly check is a guess.`;
  if (image?.good) return "This is a good part. Whatever differs from the good parts is reported as unknown.";
  if (image?.empty) return "This image has no objects, so all of it is background.";
  if (undecided.some(({ label }) => !label)) return "An unknown differs from the good parts. Click it and give it a name, or press Good part if it is harmless.";
  if (undecided.length) return "Dashed boxes are predictions. Click a box to accept, reject or correct it.";
  if (!classes.length && detectsAnomalies) return "Nothing here differs from the good parts. Drag a box around any missed defect.";
  if (!classes.length) return "Drag a box around an object, and name its class. Or press Good part on images without defects.";
  if (isTrained) return "Drag a box around any missed object. Press Complete when none is left.";
  return "Drag a box around any missed object, then press Complete. With a few boxes of each class, press Train.";
}

function renderVerdict({ prediction, detections, isPredicting }) {
  const { verdict, reason, anomaly, is_left_out: isLeftOut } = prediction ?? {};
  $("count").textContent = prediction ? detections.length : "…";
  $("predicting").classList.toggle("active", isPredicting);
  Object.assign($("verdict"), { textContent: `verdict: ${verdict}`, className: verdict ?? "", hidden: !verdict });
  $("verdict").title = `The verdict of POST /predict${anomaly == null ? "" : `. Anomaly score: ${anomaly.toFixed(2)}`}`;
  const text = [isLeftOut && "These are the predictions of the model without this image.", verdict && reason].filter(Boolean).join(" ");
  Object.assign($("reason"), { textContent: text, hidden: !text });
}

export function renderImagePanel(editor, status, heatMap) {
  const { image, history, selected, annotations } = editor;
  const hasObjects = annotations.some(({ state }) => state === "accepted" || state === "ignored");
  renderVerdict(editor);
  $("undo").disabled = !history.undo.length;
  $("redo").disabled = !history.redo.length;
  $("accept").disabled = !selected || selected.state === "accepted";
  $("accept").textContent = selected?.state === "unreviewed" && !selected.label ? "Name…" : "Accept";
  $("reject").disabled = $("box-class").disabled = $("nudge").disabled = !selected;
  $("reject").textContent = !selected || selected.state === "unreviewed" ? "Reject" : "Delete";
  if (document.activeElement !== $("box-class")) $("box-class").value = selected?.label ?? "";
  $("accept-all").disabled = !annotations.some(({ state, label }) => state === "unreviewed" && label);
  $("finish").disabled = !editor.prediction?.verdict;
  Object.assign($("complete"), { disabled: !hasObjects, ariaPressed: hasObjects && Boolean(image.complete) });
  Object.assign($("empty"), { disabled: hasObjects, ariaPressed: Boolean(image?.empty && !image.good) });
  Object.assign($("good"), { disabled: hasObjects, ariaPressed: Boolean(image?.good) });
  $("hold-out").ariaPressed = Boolean(image?.held_out);
  Object.assign($("heat-map"), { disabled: !status.detects_anomalies, ariaPressed: status.detects_anomalies && heatMap.isEnabled });
  $("unknowns").disabled = !(status.detects_anomalies || editor.thresholds.size);
  $("hint").textContent = formatHint(editor, status);
}
