// The header's long-running tasks: training, searches and downloads. Their outcomes stay on view.

import { $, onSingleClick } from "./dom.js";
import { directory, downloadFile } from "./server.js";

const STAGE_NAMES = { "": "starting", images: "reading images", features: "computing features", fingerprints: "finishing", "image statistics": "finishing" };
const OUTCOMES = {
  done: "Trained, and saved in the directory.",
  cancelled: "Training was cancelled.",
  interrupted: "Training was interrupted by a restart.",
  failed: "Training failed:",
};
const DOWNLOADS = {
  model: ["model", {}, `${directory.name}.safetensors`],
  onnx: ["model", { onnx: true }, `${directory.name}.onnx`],
  labels: ["labels", {}, `${directory.name}-labels.zip`],
};

const formatSeconds = (seconds) => (seconds < 90 ? `${Math.ceil(seconds)} s` : `${Math.round(seconds / 60)} min`);

export const formatProgress = ({ progress, remaining_seconds: remainingSeconds }) =>
  `${Math.floor(100 * progress)}%${remainingSeconds === null ? "" : `, ${formatSeconds(remainingSeconds)} left`}`;

function formatTraining(training) {
  const { state, message, stage } = training;
  if (state !== "running") return `${OUTCOMES[state]} ${message}`.trim();
  return `Training: ${STAGE_NAMES[stage] ?? stage.replace(/^learn/, "fine-tuning")}, ${formatProgress(training)}`;
}

function formatSearch(search) {
  if (search.state === "running") return `Searching: ${formatProgress(search)}`;
  return search.state === "failed" ? `The search failed: ${search.message}` : search.message;
}

const showStatus = (element, text, isError) => Object.assign(element, { textContent: text, title: text }).classList.toggle("failed", isError);

export function renderTasks({ training, search, classes, good_count: goodCount }) {
  showStatus($("search-status"), search ? formatSearch(search) : "", search?.state === "failed");
  $("cancel-search").hidden = search?.state !== "running";
  const isRunning = training?.state === "running";
  $("train").disabled = isRunning || !(goodCount || classes.some(({ boxes }) => boxes));
  $("cancel").hidden = $("training-progress").hidden = !isRunning;
  $("training-progress").value = training?.progress ?? 0;
  showStatus($("training"), training ? formatTraining(training) : "", training?.state === "failed");
}

export function connectDownloads() {
  for (const button of $("downloads").querySelectorAll("button")) {
    onSingleClick(button, async () => {
      const [[path, query, fileName], startTime] = [DOWNLOADS[button.dataset.download], Date.now()];
      const showProgress = () => showStatus($("download-status"), `Preparing ${fileName}: ${formatSeconds((Date.now() - startTime) / 1000)}`, false);
      const timer = setInterval(showProgress, 1000);
      [$("downloads").open, button.disabled] = [false, true];
      showProgress();
      try {
        await downloadFile(path, query, fileName);
        showStatus($("download-status"), `Downloaded ${fileName}.`, false);
      } catch (error) {
        showStatus($("download-status"), `Download failed: ${error.message}`, true);
      } finally {
        clearInterval(timer);
        button.disabled = false;
      }
    });
  }
}
