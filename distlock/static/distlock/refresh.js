// Polls the page's URL and replaces its live regions. Preserves the search input, the scroll
// position, the focus and the collapsed state of the filters.
"use strict";
{
    const INTERVAL = 2000;
    const TIMEOUT = 30000;
    const LIVE_SELECTOR = "[data-distlock-live], #changelist-filter ul, #changelist-search .quiet";
    const SCROLL_SELECTOR = ".results, .distlock-table";
    const FALLBACK_SELECTOR = "[data-fallback]";
    const PAUSED_KEY = "distlock.refresh.paused";

    const control = document.getElementById("distlock-refresh");
    const checkbox = control.querySelector("input");
    const status = control.querySelector("[role=status]");

    // A link that is replaced between pointerdown and pointerup receives no click event.
    let isPointerDown = false;
    addEventListener("pointerdown", () => (isPointerDown = true));
    for (const event of ["pointerup", "pointercancel", "pointermove", "blur"]) {
        addEventListener(event, ({ buttons }) => (isPointerDown = Boolean(buttons)));
    }

    let failed = false;

    function isSelected(region) {
        const selection = getSelection();
        return !selection.isCollapsed && selection.containsNode(region, true);
    }

    function showStatus() {
        const selected = Array.from(document.querySelectorAll(LIVE_SELECTOR)).some(isSelected);
        const state = !checkbox.checked ? "paused" : failed ? "failed" : selected ? "selected" : "";
        if (state !== status.dataset.state) {
            status.dataset.state = state;
            status.textContent = status.dataset[state] ?? "";
        }
    }

    function updateRegion(region, replacement) {
        if (region.isEqualNode(replacement) || isSelected(region)) {
            return;
        }
        const focusedUrl = region.contains(document.activeElement) && document.activeElement.href;
        const findScrollers = () => Array.from(region.querySelectorAll(SCROLL_SELECTOR));
        const offsets = findScrollers().map((node) => node.scrollLeft);
        region.replaceChildren(...replacement.childNodes);
        findScrollers().forEach((node, index) => (node.scrollLeft = offsets[index] ?? 0));
        Array.from(region.querySelectorAll("a"))
            .find((link) => link.href === focusedUrl)
            ?.focus({ preventScroll: true });
    }

    async function refreshPage() {
        const response = await fetch(location.href, {
            headers: { "Distlock-Refresh": "1" },
            redirect: "manual",
            signal: AbortSignal.timeout(TIMEOUT),
        });
        const page = new DOMParser().parseFromString(await response.text(), "text/html");
        // The fallback page of a Redis outage has different regions, so reload after recovery.
        const isAvailable = response.ok || response.type === "opaqueredirect";
        const isRecovered = isAvailable && !page.querySelector(FALLBACK_SELECTOR);
        if (control.matches(FALLBACK_SELECTOR) && isRecovered) {
            return location.reload();
        }
        if (!response.ok) {
            throw new Error(response.statusText);
        }
        if (checkbox.checked && !isPointerDown) {
            // Match regions by key: Django omits the result count while it equals the total.
            const getKey = (node) => node.dataset.distlockLive ?? node.tagName;
            const nodes = Array.from(page.querySelectorAll(LIVE_SELECTOR));
            for (const region of document.querySelectorAll(LIVE_SELECTOR)) {
                const index = nodes.findIndex((node) => getKey(node) === getKey(region));
                updateRegion(region, index < 0 ? region.cloneNode() : nodes.splice(index, 1)[0]);
            }
        }
    }

    async function pollPage() {
        const startedAt = performance.now();
        if (checkbox.checked && !document.hidden) {
            failed = await refreshPage().then(
                () => false,
                () => true,
            );
            showStatus();
        }
        // Back off after a slow response, which indicates a long list or an overloaded server.
        const delay = Math.max(INTERVAL, 10 * (performance.now() - startedAt));
        setTimeout(pollPage, Math.min(TIMEOUT, delay));
    }

    // Sorting, searching and filtering load a new page, so persist the state in sessionStorage.
    checkbox.addEventListener("change", () => {
        showStatus();
        sessionStorage.setItem(PAUSED_KEY, !checkbox.checked);
    });
    addEventListener("pageshow", () => {
        checkbox.checked = sessionStorage.getItem(PAUSED_KEY) !== "true";
        showStatus();
    });
    document.addEventListener("selectionchange", showStatus);

    control.hidden = false;
    setTimeout(pollPage, INTERVAL);
}
