// The dialog that names, searches for, recolors, merges or deletes a class.

import { getClassColor } from "./class_panel.js";
import { $ } from "./dom.js";
import { postJson } from "./server.js";

// Resolve to { action: "ok", "search" or "delete", name, color }, or to null. `mode` is "box", "new" or "edit".
function promptClass(mode, name = "", color = "#000000") {
  const dialog = $("class-dialog");
  [$("class-name").value, $("class-color").value, dialog.returnValue, dialog.dataset.mode] = [name, color, "", mode];
  $("class-cancel").onclick = () => dialog.close();
  $("class-delete").onclick = () => dialog.close("delete");
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue ? { action: dialog.returnValue, name: $("class-name").value.trim().replace(/\s+/g, " "), color: $("class-color").value } : null);
  });
}

// Resolve to the name of the new or existing class that the user typed, or to null.
export async function addClass(mode) {
  const result = await promptClass(mode);
  if (!result) return null;
  const { name } = await postJson("classes/add", { name: result.name });
  if (result.action === "search") await postJson("search/name", { name });
  return name;
}

// Resolve to the class's name afterwards, or to null if it was deleted.
export async function editClass(classes, name) {
  const { boxes } = classes.find((row) => row.name === name);
  const color = getClassColor(classes, name);
  const result = await promptClass("edit", name, color);
  if (!result) return name;
  if (result.action === "delete") {
    return confirm(`Delete the class "${name}" and its ${boxes} boxes?`) ? (await postJson("classes/delete", { name })).name : name;
  }
  const target = classes.find((row) => row.name !== name && row.name.toLowerCase() === result.name.toLowerCase());
  if (target && !confirm(`Merge the ${boxes} boxes of "${name}" into "${target.name}"?`)) return name;
  const newName = result.name === name ? name : (await postJson("classes/rename", { name, new_name: result.name })).name;
  if (result.color !== color) await postJson("classes/add", { name: newName, color: result.color });
  if (result.action === "search") await postJson("search/name", { name: newName });
  return newName;
}
