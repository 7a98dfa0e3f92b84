// Polls the current URL, and replaces each element whose `data-live` value has changed. A replaced
// element with a `data-subject` attribute is also announced to screen readers.
const POLL_INTERVAL_MS = 1000;

async function refreshLiveElements() {
  // A separate URL, so that the response does not replace the page that is cached for Back.
  const url = new URL(location);
  url.searchParams.set("live", "1");
  const response = await fetch(url, { cache: "no-store", redirect: "manual" });
  if (response.type === "opaqueredirect") return location.reload(); // the session has ended
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const announcements = [];
  for (const currentElement of document.querySelectorAll("[data-live]")) {
    const newElement = page.getElementById(currentElement.id);
    if (!newElement || newElement.dataset.live === currentElement.dataset.live) continue;
    replaceElement(currentElement, newElement);
    const { subject } = newElement.dataset;
    if (subject) announcements.push(`${subject}: ${newElement.textContent.trim()}.`);
  }
  if (announcements.length) {
    document.getElementById("announcer").textContent = announcements.join(" ");
  }
}

function replaceElement(currentElement, newElement) {
  const focusedElement = currentElement.contains(document.activeElement) && document.activeElement;
  currentElement.replaceWith(newElement);
  if (!focusedElement) return;
  // Focus the container if the focused control was removed, so that Enter activates no other control.
  newElement.tabIndex = -1;
  newElement.focus({ preventScroll: true });
  document.getElementById(focusedElement.id)?.focus({ preventScroll: true });
}

async function pollPage() {
  if (!document.hidden) await refreshLiveElements().catch(console.warn);
  setTimeout(pollPage, POLL_INTERVAL_MS);
}

if (document.querySelector("[data-live]")) setTimeout(pollPage, POLL_INTERVAL_MS);
