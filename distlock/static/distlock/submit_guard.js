// Ignores a double click, whose second submit would abort the first request and lose its response.
"use strict";
{
    const DOUBLE_CLICK_INTERVAL = 2000;
    const submittedAt = new WeakMap();

    addEventListener("submit", (event) => {
        const form = event.target;
        // A field named "method" would shadow the property.
        if (event.defaultPrevented || form.getAttribute("method")?.toLowerCase() !== "post") {
            return;
        }
        if (event.timeStamp - (submittedAt.get(form) ?? -Infinity) < DOUBLE_CLICK_INTERVAL) {
            event.preventDefault();
        } else {
            submittedAt.set(form, event.timeStamp);
        }
    });
}
