// The API client. An error response becomes an Error with the server's message and `status`.

let directoryId = null; // sent with every request, so that a server on another directory rejects it

export function buildUrl(path, query = {}) {
  const parameters = Object.entries({ ...query, directory_id: directoryId }).flatMap(([key, values]) => [values ?? []].flat().map((value) => [key, value]));
  return `api/${path}?${new URLSearchParams(parameters)}`;
}

async function sendRequest(path, query, options) {
  const response = await fetch(buildUrl(path, query), options).catch(() => {
    throw new Error("The server is not responding. Restart detfs ui; saved labels are intact.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const message = typeof body.detail === "string" ? body.detail : response.statusText;
  throw Object.assign(new Error(message), { status: response.status });
}

export const getJson = async (path, query) => (await sendRequest(path, query)).json();

export const postJson = async (path, query, body) =>
  (await sendRequest(path, query, { method: "POST", body: body instanceof Blob ? body : JSON.stringify(body) })).json();

export async function downloadFile(path, query, fileName) {
  const href = URL.createObjectURL(await (await sendRequest(path, query)).blob());
  Object.assign(document.createElement("a"), { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export const directory = await getJson("directory");
directoryId = directory.id;
