// A fallback for `cache_for_history`. If its cache entry is gone, the browser refetches the form on
// Back, with a new key. So store the first key in `history.state`, and restore it.
addEventListener("DOMContentLoaded", () => {
  const key = document.querySelector("[data-form-key]");
  if (!key) return;
  const [navigationEntry] = performance.getEntriesByType("navigation");
  if (navigationEntry?.type === "back_forward" && history.state?.key) key.value = history.state.key;
  history.replaceState({ key: key.value }, "");
});
