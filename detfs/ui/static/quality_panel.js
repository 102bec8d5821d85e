// The model's errors on complete images that it did not learn from.

import { $, createChangeDetector, createElement } from "./dom.js";

const hasQualityChanged = createChangeDetector();
const formatImageCount = (count) => `${count} ${count === 1 ? "image" : "images"}`;

function formatSources({ unseen_count: unseenCount, left_out_count: leftOutCount, omitted_count: omittedCount, is_finetuning_omitted: isFinetuningOmitted }) {
  if (!unseenCount && !leftOutCount) return "";
  return [
    unseenCount && `${formatImageCount(unseenCount)} that the model never learned.`,
    leftOutCount && `${formatImageCount(leftOutCount)}, each left out in turn.`,
    isFinetuningOmitted && "These figures lack the effect of Train; to measure that, hold images out.",
    omittedCount && `Not counted: ${formatImageCount(omittedCount)}.`,
  ].filter(Boolean).join(" ");
}

function formatAdvice({ classes, escapes, pending_count: pendingCount, good_count: goodCount, defective_count: defectiveCount, min_reliable_count: minCount }, status) {
  if (pendingCount) return `Measuring: ${pendingCount} more to process…`;
  if (!goodCount && !defectiveCount) return "Nothing to measure on yet. Mark two or more images Complete or Good part.";
  const listNames = (isListed) => classes.filter(isListed).map(({ name }) => name).join(", ");
  const unlearned = listNames((row) => !row.is_learned && row.misses.length);
  const scarce = listNames((row) => row.is_learned && row.found_count + row.misses.length < minCount);
  const worst = classes.find((row) => row.is_learned && row.misses.length + row.false_alarms.length);
  return [
    unlearned && `The model lacks ${unlearned}: box it in an image that is not held out.`,
    scarce && `Too few labels to tell: complete images need at least ${minCount} boxes of ${scarce}.`,
    !defectiveCount && !scarce && "To judge escapes, box some defects and press Complete.",
    goodCount < minCount && `To judge false rejects, mark at least ${minCount} images without objects.`,
    worst && (worst.misses.length >= worst.false_alarms.length ? `Label more of ${worst.name}.` : `Reject wrong predictions of ${worst.name}, or raise its threshold.`),
    !worst && escapes.length && status.detects_anomalies && "Lower the anomaly tolerance.",
  ].filter(Boolean).join(" ");
}

// `onSelect` receives the { title, names } of the images behind a clicked count.
export function renderQuality(quality, status, onSelect) {
  if (!hasQualityChanged(quality)) return;
  const imageCount = quality.unseen_count + quality.left_out_count;
  const createCell = (...children) => createElement("td", {}, ...children);
  const createCount = (title, names) =>
    createCell(createElement("button", { ariaLabel: title, disabled: !names.length, onclick: () => onSelect({ title, names: new Set(names) }) }, names.length));
  const createImageRow = (title, names, total) =>
    createElement("tr", {}, createElement("td", { colSpan: 3 }, `${title}, of ${total}`), createCount(title, names));
  $("quality-rows").replaceChildren(
    ...quality.classes.map(({ name, found_count: foundCount, misses, false_alarms: falseAlarms }) =>
      createElement("tr", {}, createCell(name), createCell(foundCount), createCount(`Missed ${name}`, misses), createCount(`False ${name}`, falseAlarms))),
    createImageRow("Escapes", quality.escapes, `${quality.defective_count} defective`),
    createImageRow("False rejects", quality.false_rejects, `${quality.good_count} good`),
    createImageRow("Sent to review", quality.reviews, imageCount),
  );
  $("quality-table").hidden = !imageCount;
  $("quality-table").tHead.hidden = !quality.classes.length;
  $("quality-sources").textContent = formatSources(quality);
  $("quality-advice").textContent = formatAdvice(quality, status);
}
