// The dialog that shows groups of similar unknowns, and labels a group in one step.

import { $, createElement, showError } from "./dom.js";
import { buildUrl, getJson, postJson } from "./server.js";
import { formatProgress } from "./tasks.js";

const CROP_SIZE = 128;

export class UnknownsDialog {
  #isSearching = false;

  // `labelBoxes(members, className)` saves the [image name, box] pairs, or rejects.
  constructor(labelBoxes) {
    this.labelBoxes = labelBoxes;
    const stopSearch = () => this.#isSearching && postJson("search/cancel").catch(showError);
    $("unknowns-stop").onclick = $("unknowns-dialog").onclose = stopSearch;
    $("unknowns-close").onclick = () => $("unknowns-dialog").close();
  }

  // `refreshStatus` replaces the status of the previous search before `render` can read it.
  async open(refreshStatus) {
    await postJson("search/unknowns");
    await refreshStatus();
    this.#isSearching = true;
    $("unknown-groups").replaceChildren();
    $("unknowns-dialog").showModal();
  }

  render({ search }) {
    if (!this.#isSearching) return;
    this.#isSearching = search?.state === "running";
    $("unknowns-stop").hidden = !this.#isSearching;
    if (this.#isSearching) $("unknowns-status").textContent = `Searching: ${formatProgress(search)}`;
    else if (search?.state === "failed") $("unknowns-status").textContent = `The search failed: ${search.message}`;
    else this.#showGroups().catch(showError);
  }

  async #showGroups() {
    const { groups, image_count: imageCount } = await getJson("unknown-groups");
    const advice = groups.length ? "Click a crop to exclude it, then name the group." : "No unknowns were found.";
    $("unknowns-status").textContent = `Images searched: ${imageCount}. ${advice}`;
    $("unknown-groups").replaceChildren(...groups.map((group) => this.#createGroup(group)));
  }

  #createGroup({ size, members }) {
    const checkboxes = members.map(([name]) => createElement("input", { type: "checkbox", checked: true, ariaLabel: name }));
    const crops = members.map(([name, box], index) =>
      createElement("label", { title: name }, checkboxes[index], createElement("img", { alt: "", loading: "lazy", draggable: false, src: buildUrl("image", { name, box, max_size: CROP_SIZE }) })));
    const input = createElement("input", { required: true, maxLength: 200, pattern: ".*\\S.*", placeholder: "Class name", ariaLabel: "Group name", autocomplete: "off" });
    input.setAttribute("list", "class-names");
    const button = createElement("button", { className: "primary" });
    const title = createElement("span", { className: "ellipsis muted" }, size > members.length ? `The best ${members.length} of ${size}` : "");
    const form = createElement("form", {}, createElement("div", { className: "crops" }, ...crops), createElement("div", { className: "row" }, input, button, title));
    const getChecked = () => members.filter((_, index) => checkboxes[index].checked);
    form.oninput = () => Object.assign(button, { textContent: `Label ${getChecked().length}`, disabled: !getChecked().length });
    form.oninput();
    form.onsubmit = async (event) => {
      event.preventDefault();
      const [checked, name] = [getChecked(), input.value];
      form.inert = true;
      try {
        await this.labelBoxes(checked, name);
        form.replaceChildren(`Labeled ${checked.length} as ${name}.`);
        const remaining = members.filter((member) => !checked.includes(member));
        if (remaining.length) form.after(this.#createGroup({ size: remaining.length, members: remaining }));
      } catch (error) {
        Object.assign(title, { textContent: error.message, title: error.message });
      }
      form.inert = false;
    };
    return form;
  }
}
