// Every page works without this. It keeps pages fresh, and shows that a form is on its way.
"use strict";

const REFRESH_MS = 4000;
const PATIENCE_MS = 10000;
let freshAt = new Date();
let refreshing = false;
let stopped = false;

function markStale(reason) {
  const banner = document.getElementById("stale");
  if (!reason) return banner.replaceChildren();
  const text = `This page is as of ${freshAt.toLocaleTimeString()}. ${reason} `;
  if (banner.firstChild?.textContent === text) return;
  const reload = Object.assign(document.createElement("a"), {
    href: location.pathname + location.search,
    textContent: stopped ? "Sign in" : "Reload",
  });
  reload.addEventListener("click", () => location.hash && location.reload());
  banner.replaceChildren(text, reload);
}

// A part with a version holds a form, which must not be replaced while someone types in it.
function update(part, fresh) {
  if (!fresh || (part.dataset.version && part.dataset.version === fresh.dataset.version)) return;
  for (const open of part.querySelectorAll("details[id][open]")) {
    fresh.ownerDocument.getElementById(open.id)?.setAttribute("open", "");
  }
  if (part.isEqualNode(fresh) || getSelection().containsNode(part, true) && String(getSelection())) return;
  const focused = part.contains(document.activeElement) && identity(document.activeElement);
  part.replaceWith(fresh);
  [...fresh.querySelectorAll("a, button, summary")]
    .find((each) => identity(each) === focused)
    ?.focus({ preventScroll: true });
}

function identity(element) {
  return element.getAttribute("href") ?? element.ariaLabel ?? element.parentElement.id;
}

async function refresh() {
  if (refreshing || stopped || document.hidden) return;
  refreshing = true;
  try {
    const reply = await fetch(location.href, {
      headers: { "Pgguard-Live": "1" },
      signal: AbortSignal.timeout(PATIENCE_MS),
    });
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    if (page.getElementById("sign-in")) {
      stopped = true;
      markStale(page.getElementById("refusal")?.textContent ?? "You have been signed out.");
    } else if (!reply.ok) {
      markStale("It could not be refreshed. Trying again.");
    } else {
      for (const part of document.querySelectorAll("[data-live]")) {
        update(part, page.getElementById(part.id));
      }
      document.title = page.title;
      freshAt = new Date();
      markStale(null);
    }
  } catch {
    markStale("The console does not answer. Trying again.");
  } finally {
    refreshing = false;
  }
}

if (document.querySelector("[data-refresh]")) {
  setInterval(refresh, REFRESH_MS);
  document.addEventListener("visibilitychange", refresh);
}

document.addEventListener("submit", (event) => {
  const { target: form, submitter: button } = event;
  if (form.ariaBusy) return event.preventDefault();
  if (!button?.dataset.busy) return;
  form.ariaBusy = "true";
  button.textContent = button.dataset.busy;
});

// What was typed beside a note outlasts a sign-in: it stays in this tab until another page opens.
const DRAFT = "pgguard-draft";
const place = `${location.pathname} ${new URLSearchParams(location.search).get("role")}`;

function typedFields() {
  const form = document.querySelector("[name=note]")?.form;
  return [...(form?.querySelectorAll("textarea, input:not([type=hidden])") ?? [])];
}

function saveDraft() {
  const values = typedFields().map((each) => [each.name, each.type === "checkbox" ? each.checked : each.value]);
  sessionStorage.setItem(DRAFT, JSON.stringify({ place, values: Object.fromEntries(values) }));
}

function restoreDraft() {
  const draft = JSON.parse(sessionStorage.getItem(DRAFT));
  const fields = typedFields();
  if (draft?.place !== place || !fields.length) return sessionStorage.removeItem(DRAFT);
  for (const field of fields.filter((each) => draft.values[each.name])) {
    field[field.type === "checkbox" ? "checked" : "value"] = draft.values[field.name];
    field.closest("details")?.setAttribute("open", "");
  }
}

const signOut = document.querySelector(".who");
if (signOut) {
  try {
    restoreDraft();
    document.addEventListener("input", saveDraft);
    signOut.addEventListener("submit", () => sessionStorage.removeItem(DRAFT));
  } catch {
    // This browser allows no storage.
  }
}

// The Back button can bring a page back just as it was left: busy, and out of date.
addEventListener("pageshow", (event) => event.persisted && location.reload());
