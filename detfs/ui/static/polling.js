// The periodic requests that keep the image list, the quality panel and the notices current.

import { $, createChangeDetector } from "./dom.js";
import { renderQuality } from "./quality_panel.js";
import { getJson, postJson } from "./server.js";

const POLL_INTERVAL_MS = 700;

// `fetchStatus` resolves to the server's status. `onDisconnect` runs when a request has failed.
export function startPolling({ fetchStatus, imageList, showMistakes, onDisconnect }) {
  const detectors = Array.from({ length: 3 }, createChangeDetector);
  const [haveImagesChanged, haveVerdictsChanged, hasQualityChanged] = detectors;

  async function refreshPanels(status) {
    const versions = [status.version, status.model_version, status.prediction_version];
    imageList.setClasses(status.classes.map(({ name }) => name));
    if (haveImagesChanged(status.version)) await imageList.fetchImages();
    const { results } = await postJson("thumbnail-results", {}, [...imageList.buttons.keys()]);
    imageList.setResults(results);
    if (haveVerdictsChanged(versions) || imageList.verdicts?.pendingCount) await imageList.fetchVerdicts();
    $("quality").classList.toggle("outdated", !status.is_model_current);
    if ($("quality").open && status.is_model_current && hasQualityChanged(versions)) {
      renderQuality(await getJson("quality"), status, showMistakes);
    }
  }

  async function pollServer() {
    let notices;
    try {
      const status = await fetchStatus();
      await refreshPanels(status);
      notices = status.notices;
    } catch (error) {
      notices = [error.message];
      // A restarted server counts its versions from the start.
      for (const resetDetector of [...detectors, onDisconnect]) resetDetector();
    }
    Object.assign($("notices"), { textContent: notices.join("\n"), hidden: !notices.length });
    setTimeout(pollServer, POLL_INTERVAL_MS);
  }

  pollServer();
}
