// Requests to the dashboard's server. A failure is an Error with a sentence for the operator.

const TOKEN = "semel-token";
const QUESTION_MS = 60_000;
const CHANGE_MS = 300_000;
const OVERVIEW_MS = 8_000;

const UNANSWERED = "The dashboard's server does not answer. Check that `semel ui` is running.";
const IN_DOUBT =
  "`semel ui` gave no answer. The change may still take effect, so look before you repeat it.";

let contact = new AbortController();

export const keepToken = (token) => sessionStorage.setItem(TOKEN, token);

export const get = (name, query = {}, deadline = QUESTION_MS) =>
  send(`api/${name}?${queryOf(query)}`, {}, null, deadline);

export const post = (name, body) =>
  send(`api/${name}`, { "Content-Type": "application/json" }, JSON.stringify(body), CHANGE_MS);

/** The server has this in memory. If it cannot answer, no other request is worth waiting for. */
export async function getOverview(after) {
  try {
    return await get("overview", { after }, OVERVIEW_MS);
  } catch (error) {
    if (error.cause?.name === "TimeoutError") {
      contact.abort();
      contact = new AbortController();
    }
    throw error;
  }
}

export const queryOf = (values) =>
  new URLSearchParams(Object.entries(values).filter(([, value]) => value != null));

async function send(url, headers, body, deadline) {
  const token = sessionStorage.getItem(TOKEN);
  if (token) headers.Authorization = `Bearer ${token}`;
  const signal = AbortSignal.any([contact.signal, AbortSignal.timeout(deadline)]);
  let response, answer;
  try {
    response = await fetch(url, { method: body ? "POST" : "GET", headers, body, signal });
    answer = await response.json();
  } catch (error) {
    throw new Error(body ? IN_DOUBT : UNANSWERED, { cause: signal.reason ?? error });
  }
  if (response.ok) return answer;
  throw Object.assign(new Error(answer.error), { status: response.status });
}
